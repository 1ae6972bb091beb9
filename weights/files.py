"""Open weight files as memory-mapped tensors.

Opening one costs only its header, and all processes share what they do read. Nothing is unpickled
with code execution allowed.
"""

import json
import math
import mmap
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.weights.headers import Entry, Header, gguf_header, json_object, safetensors_header
from wan_sp.weights.torch_files import LEGACY_MAGIC, ZIP_MAGIC, read_torch_file, split_key

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
EXAMPLE_FOLDER = "a Wan model in the diffusers layout, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
_AGAIN = "download it again."


@dataclass
class MappedStateDict:
    """The tensors and metadata of one model's files, memory-mapped."""

    path: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Read-only, and perhaps not aligned: copy one before a matmul.

    A quantized GGUF tensor is a row of bytes for each of its blocks.
    """
    metadata: dict[str, str] = field(default_factory=dict)
    ggml_types: dict[str, tuple[gguf.GGMLQuantizationType, tuple[int, ...]]] = field(default_factory=dict)
    """The type and the shape of each quantized GGUF tensor."""
    maps: list[mmap.mmap] = field(default_factory=list)
    states: dict[Path, os.stat_result] = field(default_factory=dict)
    outer_keys: tuple[str, ...] = ()
    """The keys at the top of a torch file that holds the tensors under one of them."""

    @property
    def name(self) -> str:
        """The quoted path, for messages."""
        return repr(str(self.path))

    def json_metadata(self, key: str, section: str | None = None) -> dict[str, Any]:
        """Parse the JSON object in one metadata entry, or one `section` of it. A missing one is empty."""
        try:
            content = json_object(self.metadata.get(key, "{}"))
            if section and not isinstance(content := content.get(section, {}), dict):
                raise ValueError(f"its {section!r} is not a JSON object")
        except ValueError as error:
            raise InputError(
                f"The {key!r} in the header of {self.name} is damaged ({error}); {_AGAIN}"
            ) from error
        return content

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


def open_weights(path: Path, variant: str | None = None, copy_on_write: bool = False) -> MappedStateDict:
    """Open a weight file, or a folder with one model's safetensors in it.

    `file:key` is the state dict under that key of a torch file. With `copy_on_write` the tensors may be
    written to, which leaves the file as it is, and `drop_pages` undoes.
    """
    stored, access = MappedStateDict(path), mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_READ
    path, key = split_key(path)
    for file in _files_in(path, variant) if path.is_dir() else [path]:
        try:
            with file.open("rb") as stream:
                stored.states[file] = os.fstat(stream.fileno())
                if parse := _parser_for(file, stream.read(64)):
                    if key is not None:
                        raise InputError(f"{str(file)!r} holds only one model; leave ':{key}' out.")
                    _add(file, mmap.mmap(stream.fileno(), 0, access=access), parse, stored)
                else:
                    tensors, stored.outer_keys = read_torch_file(file, key)
                    stored.tensors |= tensors
        except FileNotFoundError:
            raise InputError(f"The file {str(file)!r} does not exist; check the path.") from None
        except OSError as error:
            is_over_commit_limit = getattr(error, "winerror", None) == 1455
            remedy = "enlarge Windows' page file" if is_over_commit_limit else "check its permissions"
            raise InputError(f"{str(file)!r} cannot be read ({error}); {remedy}.") from error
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
    homes = read_json(found[0]).get("weight_map")
    if not (homes and isinstance(homes, dict) and all(isinstance(x, str) for x in homes.values())):
        raise InputError(f"{str(found[0])!r} does not list the files of the weights; {_AGAIN}")
    return [folder / name for name in sorted(set(homes.values()))]


def _parser_for(file: Path, start: bytes) -> Callable[[mmap.mmap], Header] | None:
    """Return the parser of the file's header, or None for a torch file."""
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{str(file)!r} is a Git LFS pointer, not the weights; run `git lfs pull`.")
    if start.startswith(b"GGUF"):
        return gguf_header
    if start.startswith(ZIP_MAGIC) or LEGACY_MAGIC in start:
        return None
    # A header's length is 8 bytes, of which the last 4 are zero. What follows may be damaged.
    if start[8:9] == b"{" or (any(start[:4]) and start[4:8] == bytes(4)):
        return safetensors_header
    raise InputError(f"{str(file)!r} is not a safetensors, GGUF or torch file of weights; {_AGAIN}")


def _add(file: Path, data: mmap.mmap, parse: Callable[[mmap.mmap], Header], stored: MappedStateDict) -> None:
    """Add the tensors of a mapped safetensors or GGUF file to `stored`."""
    stored.maps.append(data)
    try:
        entries, metadata = parse(data)
        stored.metadata |= metadata
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            for key, entry in entries.items():
                if entry.dtype in _DTYPES:
                    stored.tensors[key] = _view(data, key, entry, _DTYPES[entry.dtype])
                elif parse is gguf_header:
                    kind = gguf.GGMLQuantizationType[entry.dtype]
                    block = gguf.GGML_QUANT_SIZES[kind][1]
                    rows = entry._replace(shape=(entry.size // block, block))
                    stored.tensors[key] = _view(data, key, rows, torch.uint8)
                    stored.ggml_types[key] = kind, entry.shape
                else:
                    raise UnsupportedError(
                        f"{str(file)!r} holds {entry.dtype} tensors, which we do not read; use fp8 or GGUF."
                    )
    except ValueError as error:
        raise InputError(f"{str(file)!r} is cut short or damaged ({error}); {_AGAIN}") from error


def _view(data: mmap.mmap, key: str, entry: Entry, dtype: torch.dtype) -> Tensor:
    """View a tensor where it lies. Unlike a view of another tensor, `frombuffer` takes any byte offset."""
    if (count := math.prod(entry.shape)) * dtype.itemsize != entry.size:
        raise ValueError(f"the shape {entry.shape} does not fit the data of {key!r}")
    if not count:
        return torch.empty(entry.shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype, count=count, offset=entry.start).view(entry.shape)


def read_json(file: Path) -> dict[str, Any]:
    """Read a JSON object that lies beside a model's weights."""
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise InputError(
            f"The folder {str(file.parent)!r} has no {file.name}; give {EXAMPLE_FOLDER}."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{str(file)!r} cannot be read ({error}); download it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{str(file)!r} holds no settings; download it again.")
    return content
