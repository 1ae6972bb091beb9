"""Open weight files as memory-mapped tensors.

Opening one costs only its header, and all processes share what they do read. Nothing is unpickled
with code execution allowed.
"""

import json
import mmap
import os
import pickle
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from wan_sp.models.loading.folders import read_json
from wan_sp.sp_backend.errors import InputError, UnsupportedError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
_AGAIN = "download it again."

TABLE = "wan_sp.table"
"""The key, in a `MappedStateDict.metadata`, of the name under which a torch file held its weights."""
_TABLES = ("generator_ema", "generator", "generator_lora", "model")
"""The keys under which Self-Forcing and LongLive save a model, in order of preference."""


@dataclass
class MappedStateDict:
    """The tensors and metadata of one model's files, memory-mapped."""

    path: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Read-only. A quantized GGUF tensor is its rows of bytes."""
    metadata: dict[str, str] = field(default_factory=dict)
    ggml_types: dict[str, gguf.GGMLQuantizationType] = field(default_factory=dict)
    maps: list[mmap.mmap] = field(default_factory=list)
    states: dict[Path, os.stat_result] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The quoted path, for messages."""
        return repr(str(self.path))

    def check_unchanged(self) -> None:
        """Raise if a file was written to in place.

        One that was removed or replaced stays mapped as it was.
        """
        for file, then in self.states.items():
            now = file.stat() if file.exists() else then
            if os.path.samestat(now, then) and (now.st_mtime_ns, now.st_size) != (
                then.st_mtime_ns,
                then.st_size,
            ):
                raise InputError(f"{str(file)!r} was written to while in use; load the pipeline again.")

    def drop_pages(self) -> None:
        """Release the pages that were read. The system keeps them cached while it has memory to spare."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for each in self.maps:
                each.madvise(mmap.MADV_DONTNEED)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MappedStateDict":
        return self


def open_weights(path: Path, variant: str | None = None) -> MappedStateDict:
    """Open a weight file, or a folder with one model's safetensors in it."""
    stored = MappedStateDict(path)
    for file in _files_in(path, variant) if path.is_dir() else [path]:
        try:
            with file.open("rb") as stream:
                stored.states[file] = os.fstat(stream.fileno())
                start = stream.read(64)
                _reader_for(file, start)(file, stream.fileno(), stored)
        except FileNotFoundError:
            raise InputError(f"The file {str(file)!r} does not exist; check the path.") from None
        except OSError as error:
            raise InputError(f"{str(file)!r} cannot be read ({error}); check its permissions.") from error
    return stored


def _files_in(folder: Path, variant: str | None) -> list[Path]:
    indexes = sorted(folder.glob("*.safetensors.index*.json"))
    found = indexes or sorted(folder.glob("*.safetensors"))
    if len(found) > 1:  # Variants are named as in diffusion_pytorch_model.fp16.safetensors.
        plain = [file for file in found if file.name.count(".") == (3 if indexes else 1)]
        found = [file for file in found if f".{variant}." in file.name] or plain
    if len(found) != 1:
        raise InputError(
            f"The folder {str(folder)!r} does not hold one model's safetensors; "
            "name the file, or the folder of one expert."
        )
    if not indexes:
        return found
    return [folder / name for name in sorted(set(read_json(found[0]).get("weight_map", {}).values()))]


def _reader_for(file: Path, start: bytes) -> Any:
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{str(file)!r} is a Git LFS pointer, not the weights; run `git lfs pull`.")
    if start[8:9] == b"{":
        return _read_safetensors
    if start.startswith(b"GGUF"):
        return _read_gguf
    if start.startswith(b"PK\x03\x04"):
        return _read_torch
    raise InputError(f"{str(file)!r} is not a safetensors, GGUF or torch file of weights; {_AGAIN}")


def _read_safetensors(file: Path, descriptor: int, stored: MappedStateDict) -> None:
    """Map a safetensors file. The library checks the header, but its mapping could not release pages."""
    try:
        with safe_open(file, "numpy") as checked:
            stored.metadata |= checked.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{str(file)!r} is cut short or damaged ({error}); {_AGAIN}") from error
    data = _map(descriptor, stored)
    start = 8 + int.from_bytes(stored.maps[-1][:8], "little")
    for key, entry in json.loads(stored.maps[-1][8:start]).items():
        if key == "__metadata__":
            continue
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedError(
                f"{str(file)!r} holds {entry['dtype']} tensors, which we do not read; use fp8 or GGUF."
            )
        first, stop = (start + offset for offset in entry["data_offsets"])
        stored.tensors[key] = _view(data[first:stop], _DTYPES[entry["dtype"]], entry["shape"])


def _read_gguf(file: Path, descriptor: int, stored: MappedStateDict) -> None:
    try:
        tensors = gguf.GGUFReader(file).tensors
    except (ValueError, IndexError, KeyError) as error:
        raise InputError(f"{str(file)!r} is cut short or damaged ({error}); {_AGAIN}") from error
    data = _map(descriptor, stored)
    for tensor in tensors:
        raw = data[int(tensor.data_offset) : int(tensor.data_offset) + int(tensor.n_bytes)]
        if dtype := _DTYPES.get(tensor.tensor_type.name):
            stored.tensors[tensor.name] = _view(raw, dtype, tensor.shape[::-1].tolist())
        else:
            stored.tensors[tensor.name] = raw.view(tensor.data.shape)
            stored.ggml_types[tensor.name] = tensor.tensor_type


def _read_torch(file: Path, descriptor: int, stored: MappedStateDict) -> None:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{str(file)!r} holds more than tensors, and opening it could run code; use a safetensors file."
        ) from error
    except RuntimeError as error:
        raise InputError(f"{str(file)!r} is cut short or damaged; {_AGAIN}") from error
    tables = (name for name in _TABLES if isinstance(content, dict) and isinstance(content.get(name), dict))
    if table := next(tables, None):
        stored.metadata[TABLE] = table
        content = {str(key).replace("_fsdp_wrapped_module.", ""): x for key, x in content[table].items()}
    if not (isinstance(content, dict) and all(isinstance(x, Tensor) for x in content.values())):
        raise InputError(f"{str(file)!r} is not a table of weights; use a safetensors file.")
    stored.tensors |= content


def _map(descriptor: int, stored: MappedStateDict) -> Tensor:
    stored.maps.append(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(stored.maps[-1], dtype=torch.uint8)


def _view(raw: Tensor, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if not len(raw):
        return torch.empty(shape, dtype=dtype)
    is_aligned = raw.storage_offset() % dtype.itemsize == 0
    return (raw if is_aligned else raw.clone()).view(dtype).view(shape)
