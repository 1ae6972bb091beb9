"""Parse the headers of safetensors and GGUF files. A damaged one raises ValueError.

The libraries' own readers do not serve: safetensors' refuses bytes that belong to no tensor, which ComfyUI
accepts, and gguf's believes every count that a file declares.
"""

import json
import math
import mmap
import struct
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import gguf

_MAX_HEADER_BYTES = 100_000_000  # As in the safetensors library.
_MAX_ITEMS = 2**20  # The longest lists in real headers are vocabularies, of a quarter of this.
_MAX_DIMENSIONS = 8

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
"""Where ComfyUI-GGUF notes the shape of a tensor that was reshaped to fit whole quantization blocks."""
_GGUF_NUMBERS = {
    gguf.GGUFValueType.BOOL: "?",
    gguf.GGUFValueType.UINT8: "B",
    gguf.GGUFValueType.UINT16: "H",
    gguf.GGUFValueType.UINT32: "I",
    gguf.GGUFValueType.UINT64: "Q",
    gguf.GGUFValueType.INT8: "b",
    gguf.GGUFValueType.INT16: "h",
    gguf.GGUFValueType.INT32: "i",
    gguf.GGUFValueType.INT64: "q",
    gguf.GGUFValueType.FLOAT32: "f",
    gguf.GGUFValueType.FLOAT64: "d",
}
"""Their codes in `struct`."""


class Entry(NamedTuple):
    """One tensor of a file."""

    dtype: str
    """As the file's format names it."""
    shape: tuple[int, ...]
    start: int
    """Its first byte, from the start of the file."""
    size: int
    """In bytes."""


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


def json_object(text: str | bytes) -> dict[str, Any]:
    """Parse a JSON object. Anything else raises ValueError."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError("not a JSON object")
    return content


def safetensors_header(data: mmap.mmap) -> Header:
    cursor = _Cursor(data)
    text = cursor.string()
    try:
        content = json_object(text)
    except ValueError as error:
        raise ValueError(f"its header is {error}") from error
    metadata = content.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is not a JSON object")
    entries = {}
    for key, entry in content.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(first), int(stop)]} if (
                0 <= first <= stop
            ):
                entries[key] = Entry(dtype, _shape(key, shape), cursor.position + first, stop - first)
            case _:
                raise ValueError(f"its header gives no valid dtype, shape and offsets for {key!r}")
    _check_places(entries, len(data))
    return Header(entries, {key: x if isinstance(x, str) else json.dumps(x) for key, x in metadata.items()})


def gguf_header(data: mmap.mmap) -> Header:
    cursor = _Cursor(data)
    _, version = cursor.numbers("I", 2)
    if version not in (2, 3):
        raise ValueError(f"its GGUF version reads as {version}, not 2 or 3")
    num_tensors, num_fields = cursor.count(), cursor.count()
    fields = {cursor.string().decode(): _gguf_value(cursor, cursor.number("I")) for _ in range(num_fields)}

    entries = {}
    for _ in range(num_tensors):
        key = cursor.string().decode()
        shape = _shape(key, cursor.numbers("Q", cursor.count("I"))[::-1])
        kind, offset = gguf.GGMLQuantizationType(cursor.number("I")), cursor.number("Q")
        original = _shape(key, fields.get(_ORIGINAL_SHAPE + key, shape))
        blocks, rest = divmod(math.prod(shape), gguf.GGML_QUANT_SIZES[kind][0])
        if rest or math.prod(original) != math.prod(shape):
            raise ValueError(f"the shape {original} does not fit the data of {key!r}")
        entries[key] = Entry(kind.name, original, offset, blocks * gguf.GGML_QUANT_SIZES[kind][1])

    alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or len(entries) != num_tensors:
        raise ValueError("its header has no valid alignment, or names a tensor twice")
    start = cursor.position + -cursor.position % alignment
    entries = {key: entry._replace(start=start + entry.start) for key, entry in entries.items()}
    _check_places(entries, len(data))
    return Header(entries, {})


class _Cursor:
    """Reads little-endian values one after another, and never past the end of a header."""

    def __init__(self, data: mmap.mmap) -> None:
        self.position = 0
        self._data = data

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        raw = self._take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", raw)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, code: str = "Q") -> int:
        if (count := self.number(code)) > _MAX_ITEMS:
            raise ValueError(f"its header declares {count} items")
        return count

    def string(self) -> bytes:
        return self._take(self.number("Q"))

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > min(len(self._data), _MAX_HEADER_BYTES):
            raise ValueError(f"its header declares {self.position} bytes or more")
        return self._data[start : self.position]


def _gguf_value(cursor: _Cursor, kind: int) -> Any:
    if kind == gguf.GGUFValueType.STRING:
        return cursor.string()
    if kind != gguf.GGUFValueType.ARRAY:
        return cursor.number(_gguf_code(kind))
    kind, count = cursor.number("I"), cursor.count()
    if kind == gguf.GGUFValueType.STRING:
        return [cursor.string() for _ in range(count)]
    return cursor.numbers(_gguf_code(kind), count)


def _gguf_code(kind: int) -> str:
    if kind not in _GGUF_NUMBERS:
        raise ValueError(f"its header has a value of the unknown type {kind}")
    return _GGUF_NUMBERS[gguf.GGUFValueType(kind)]


def _shape(key: str, sizes: object) -> tuple[int, ...]:
    shape = tuple(sizes) if isinstance(sizes, Iterable) else (None,)
    is_valid = len(shape) <= _MAX_DIMENSIONS and all(type(x) is int and x >= 0 for x in shape)
    if not is_valid or math.prod(filter(None, shape)) >= 2**48:  # An empty tensor's other sizes too.
        raise ValueError(f"its header gives no valid shape for {key!r}")
    return shape


def _check_places(entries: dict[str, Entry], file_size: int) -> None:
    """Check that the tensors lie inside the file, and apart. Bytes between and after them are allowed."""
    places = sorted((x.start, x.start + x.size, key) for key, x in entries.items() if x.size)
    for (_, stop, key), (start, _, other) in pairwise(places):
        if stop > start:
            raise ValueError(f"{key!r} and {other!r} overlap")
    if places and places[-1][1] > file_size:
        raise ValueError(f"it has {file_size} bytes of {places[-1][1]}")
