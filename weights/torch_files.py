"""Read a torch file without running its code, and find the state dict in it.

A trainer saves several state dicts in one file, each under a key. `model.pt:generator_ema` names one.
"""

import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wan_sp.sp_backend.errors import InputError, UnsupportedError

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
"""Near the start of a file in the format from before torch 1.6."""

_KEYS = ("generator", "generator_ema", "generator_lora", "state_dict", "model")
"""The keys of a model, in order of preference. LongLive's and Self-Forcing's inference take the first."""
_QUANTIZERS = ("torchao", "quanto", "bitsandbytes")


class TorchFile(NamedTuple):
    tensors: dict[str, Tensor]
    outer_keys: tuple[str, ...]
    """The keys at the top of the file, if the state dict is under one of them."""


def split_key(path: Path) -> tuple[Path, str | None]:
    """Split `file:key`. A path that exists as it is written has no key."""
    name, _, key = path.name.rpartition(":")
    if name and not path.exists() and (path.parent / name).is_file():
        return path.parent / name, key
    return path, None


def read_torch_file(file: Path, key: str | None) -> TorchFile:
    """Read the state dict under `key`, or else the one that the file's own project would run."""
    name, content = repr(str(file)), _load(file)
    outer = content if isinstance(content, dict) else {}
    choices = [each for each, x in outer.items() if _has_tensors(x)]
    if key is None and (usual := [each for each in _KEYS if each in choices]):
        key = usual[0]
    elif key is None and choices and not _has_tensors(outer):
        if len(choices) > 1:
            raise InputError(
                f"{name} holds several models, {choices}; name one, as in {file.name}:{choices[0]}."
            )
        key = choices[0]
    elif key is not None and key not in choices:
        remedy = f"name one of {choices}" if choices else "give the file alone"
        raise InputError(f"{name} holds no model under the key {key!r}; {remedy}.")
    state = outer if key is None else outer[key]
    if not _has_tensors(state):
        raise InputError(f"{name} is not a table of weights; use a safetensors file.")

    tensors = {}
    for each, x in state.items():
        if not isinstance(x, Tensor):  # Such as the number of the step.
            continue
        if type(x) not in (Tensor, nn.Parameter) or x.is_quantized:
            raise unreadable_quantization(name, f"{type(x).__module__}.{type(x).__name__} ({x.dtype})")
        if x.is_meta or x.layout != torch.strided:
            raise InputError(f"{name} holds no dense values for {each!r}; use a safetensors file.")
        tensors[str(each).replace("_fsdp_wrapped_module.", "")] = x.detach()
    return TorchFile(tensors, () if key is None else tuple(map(str, outer)))


def _has_tensors(content: object) -> bool:
    return isinstance(content, dict) and any(isinstance(x, Tensor) for x in content.values())


def _load(file: Path) -> Any:
    name = repr(str(file))
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=_is_mappable(file))
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):  # torch has refused it unread.
            raise InputError(
                f"{name} is in torch's format from before 1.6, which PyTorch {torch.__version__} cannot open "
                "safely; use a safetensors file, or load it with PyTorch 2.15 or earlier and save it again."
            ) from error
        if quantizer := next((each for each in _QUANTIZERS if f"{each}." in str(error)), None):
            raise unreadable_quantization(name, quantizer) from error
        raise InputError(
            f"{name} holds more than tensors, and opening it could run code; use a safetensors file."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{name} is cut short or damaged ({error!r}); download it again.") from error


def _is_mappable(file: Path) -> bool:
    """Whether it is a zip file that is not compressed. torch would map compressed bytes as the values."""
    with file.open("rb") as stream:
        if stream.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            return False
        with zipfile.ZipFile(stream) as archive:
            return all(x.compress_type == zipfile.ZIP_STORED for x in archive.infolist())


def unreadable_quantization(title: str, what: object) -> UnsupportedError:
    return UnsupportedError(
        f"{title} is quantized with {what}, which we do not read; "
        "use an fp8, int8, mxfp8, nvfp4 or GGUF (Q2_K to Q8_0) file."
    )
