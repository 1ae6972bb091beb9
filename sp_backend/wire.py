"""Turn the values that ranks exchange into bytes and back, without pickle, so that no peer can run code here.

A message is one line of JSON, then the raw bytes of the tensors and arrays in it. In the JSON, what is not a
scalar or a list is an object with one key, which names its kind. Decoding imports nothing, and builds only
the kinds that are listed here.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError

_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_NAMED: dict[str, Any] = {"device": torch.device, "error": InputError}  # Each is rebuilt from its `str`.
_PACKAGE = __name__.partition(".")[0] + "."


def encode(value: object, as_text_if_unknown: bool = False) -> bytearray:
    """Return the message for a value. Tensors arrive on the CPU, or stay on the meta device.

    An object of another kind raises `UnsupportedError`, or with `as_text_if_unknown`, arrives as its `repr`.
    """
    encoder = _Encoder(as_text_if_unknown)
    header = json.dumps(encoder.describe(value), separators=(",", ":"))
    return bytearray().join([header.encode(), b"\n", *encoder.buffers])


def decode(message: bytes | bytearray) -> Any:
    """Return the value in a message from `encode`. Bytes after its end are ignored."""
    try:
        end = message.index(b"\n")
        return _Decoder(memoryview(message)[end + 1 :]).build(json.loads(message[:end]))
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
        raise WanSPError(
            f"A rank sent a message that cannot be read ({error}); run the same version of wan-sp on all."
        ) from error


class _Encoder:
    def __init__(self, as_text_if_unknown: bool) -> None:
        self.buffers: list[Any] = []
        self._as_text_if_unknown = as_text_if_unknown

    def describe(self, x: Any) -> Any:
        """Return the JSON value for `x`, and add its raw bytes to `buffers`."""
        if isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "biufc":
            kind = "array" if isinstance(x, np.ndarray) else "number"
            return {kind: [x.dtype.str, x.shape, self._add(np.ascontiguousarray(x).reshape(-1).view("u1"))]}
        if x is None or isinstance(x, (int, float, str)):
            return x
        if isinstance(x, list):
            return list(map(self.describe, x))
        if isinstance(x, Mapping):
            return {"dict": [[self.describe(key), self.describe(each)] for key, each in x.items()]}
        if isinstance(x, Tensor):
            return self._describe_tensor(x)
        if isinstance(x, (bytes, bytearray)):
            return {"bytes": [self._add(x)]}
        if isinstance(x, range):
            return {"range": [x.start, x.stop, x.step]}
        if isinstance(x, PurePath):
            return {"path": [x.as_posix()]}
        if isinstance(x, torch.dtype):
            return {"dtype": [str(x)]}
        if _is_record(cls := type(x)):
            return {"record": [cls.__module__, cls.__name__, *map(self.describe, x)]}
        if kinds := [kind for kind, each in _SEQUENCES.items() if isinstance(x, each)]:
            return {kinds[0]: list(map(self.describe, x))}
        if kinds := [kind for kind, each in _NAMED.items() if isinstance(x, each)]:
            return {kinds[0]: [str(x)]}
        if self._as_text_if_unknown:
            return repr(x)
        raise UnsupportedError(
            f"A {cls.__name__} cannot be sent to other ranks, which take data only; "
            "give numbers, text, tensors, arrays, or lists and dicts of them."
        )

    def _describe_tensor(self, x: Tensor) -> Any:
        """The order of its dimensions in memory is kept, since kernels, and so rounding, follow it."""
        if x.is_meta:
            return {"meta": [str(x.dtype), x.shape]}
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        stored = x.detach().permute(order)
        flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu")
        flat.view(stored.shape).copy_(stored)
        return {"tensor": [str(x.dtype), stored.shape, order, self._add(flat.view(torch.uint8).numpy())]}

    def _add(self, data: Any) -> int:
        self.buffers.append(memoryview(data))
        return len(data)


class _Decoder:
    def __init__(self, data: memoryview) -> None:
        self._data = data  # What has yet to be read.

    def build(self, x: Any) -> Any:
        if isinstance(x, list):
            return list(map(self.build, x))
        if not isinstance(x, dict):
            return x
        ((kind, parts),) = x.items()
        match kind, self.build(parts):
            case "dict", pairs:
                return dict(pairs)
            case "tensor", [dtype, shape, order, size]:
                flat = torch.empty(len(data := self._take(size)), dtype=torch.uint8, device="cpu")
                flat.numpy()[:] = np.frombuffer(data, "u1")
                return flat.view(_DTYPES[dtype]).view(shape).permute(np.argsort(order).tolist())
            case "meta", [dtype, shape]:
                return torch.empty(shape, dtype=_DTYPES[dtype], device="meta")
            case "array" | "number", [str(dtype), shape, size]:
                array = np.frombuffer(self._take(size), dtype).reshape(shape).copy()  # It refuses objects.
                return array if kind == "array" else array[()]
            case "bytes", [size]:
                return bytes(self._take(size))
            case "range", bounds:
                return range(*bounds)
            case "path", [text]:
                return Path(text)
            case "dtype", [name]:
                return _DTYPES[name]
            case "record", [str(module), name, *fields] if module.startswith(_PACKAGE):
                if _is_record(cls := vars(sys.modules[module])[name]):
                    return cls._make(fields)
            case _, items if kind in _SEQUENCES:
                return _SEQUENCES[kind](items)
            case _, [str(text)] if kind in _NAMED:
                return _NAMED[kind](text)
        raise ValueError(f"it holds a {kind!r} that is not known")

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._data):
            raise ValueError("it is cut short")
        taken, self._data = self._data[:size], self._data[size:]
        return taken


def _is_record(cls: Any) -> bool:
    """Whether this is one of wan-sp's own named tuples, which are built without running any code."""
    is_named_tuple = isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")
    return is_named_tuple and cls.__module__.startswith(_PACKAGE)
