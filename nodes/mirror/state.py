"""Find what a call has changed in an object, one level deep, and make the same change to another."""

import collections
import enum
import pickle
import random
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), range, torch.dtype, torch.Size})
"""The types whose values hold no other object, and are compared by value."""
_IMMUTABLE: tuple[Any, ...] = (
    *(*ATOMS, tuple, frozenset, slice, enum.Enum, torch.device, np.generic, np.dtype),
    *(types.CodeType, types.MethodType, types.BuiltinFunctionType, types.MappingProxyType),
    *(property, staticmethod, classmethod, types.ModuleType, torch.Tensor, weakref.ref),
)
WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_MAPPINGS = (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_SEQUENCES = (list, set, collections.deque, bytearray, weakref.WeakSet)
_NUMPY_GENERATORS: tuple[Any, ...] = (np.random.Generator, np.random.BitGenerator)


class Delta(NamedTuple):
    """The entries of a mapping that were set, and the keys that were removed."""

    put: dict[Any, Any]
    gone: list[Any]


def is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in ATOMS and a == b)


def delta_of(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> Delta | None:
    put = {key: x for key, x in new.items() if key not in old or not is_same(old[key], x)}
    gone = [key for key in old if key not in new]
    return Delta(put, gone) if put or gone else None


def set_attributes(owner: Any, delta: Delta) -> None:
    """Apply a delta to `vars(owner)`, bypassing any `__setattr__` of an instance."""
    for name, value in delta.put.items():
        if isinstance(owner, type) or name == "__class__":
            setattr(owner, name, value)
        else:
            vars(owner)[name] = value
    for name in vars(owner).keys() & delta.gone:
        if isinstance(owner, type):
            delattr(owner, name)
        else:
            del vars(owner)[name]


class Change(NamedTuple):
    """What became of one part of an object's state."""

    part: str
    """A key of `_parts_of`."""
    value: Any
    """The `Delta` of its attributes or slots, or else the whole of the part."""

    @property
    def can_be_applied(self) -> bool:
        return self.part != "opaque"

    def is_like(self, other: "Change") -> bool:
        """Whether both set the same values: equal atoms, and otherwise the very same objects."""
        ours, theirs = (_flat(x.value) for x in (self, other))
        return self.part == other.part and len(ours) == len(theirs) and all(map(is_same, ours, theirs))

    def apply(self, target: Any) -> None:
        value = self.value
        if self.part == "attributes":
            set_attributes(target, value)
        elif self.part == "slots":
            for name, x in value.put.items():
                object.__setattr__(target, name, x)
            for name in value.gone:
                object.__delattr__(target, name)
        elif self.part == "items":
            target.clear()
            (target.update if isinstance(target, (*_MAPPINGS, set, weakref.WeakSet)) else target.extend)(
                value
            )
        elif self.part == "array":
            target[...] = np.frombuffer(value[0], target.dtype).reshape(target.shape)
        elif self.part == "generator":
            _set_generator(target, value[0])


def _flat(value: Any) -> list[Any]:
    if isinstance(value, Delta):
        return [*value.put, *value.put.values(), *value.gone]
    return [each for item in value for each in (item if type(item) is tuple else [item])]


class Snapshot:
    """The state of some objects at one moment. Those that cannot change are left out."""

    def __init__(self, objects: Iterable[tuple[Any, Any]]) -> None:
        """Take it. `objects` are pairs of a key and an object."""
        changeable = {id(x): (key, x) for key, x in objects if not isinstance(x, _IMMUTABLE)}
        self._entries = [(key, x, _parts_of(x)) for key, x in changeable.values()]

    def changes(self) -> Iterator[tuple[Any, Any, Change]]:
        """Yield the key, the object and the change, for each part that differs now."""
        for key, x, before in self._entries:
            for part, now in _parts_of(x).items():
                old = before.get(part, {})
                if isinstance(now, dict):
                    if delta := delta_of(old, now):
                        yield key, x, Change(part, delta)
                elif len(now) != len(old) or not all(map(is_same, old, now)):
                    is_dict = part == "items" and isinstance(x, _MAPPINGS)
                    yield key, x, Change(part, list(x.items()) if is_dict else now)

    def undo(self) -> bool:
        """Give each object its state of that moment again. Return whether any had changed."""
        changed = [(x, change.part) for _, x, change in self.changes()]
        before = {id(x): parts for _, x, parts in self._entries}
        for x, part in changed:
            old = before[id(x)].get(part, {})
            if isinstance(old, dict):
                old = delta_of(_parts_of(x)[part], old)
            elif part == "items" and isinstance(x, _MAPPINGS):
                old = zip(old[::2], old[1::2], strict=True)
            Change(part, old).apply(x)
        return bool(changed)


def _parts_of(x: Any) -> dict[str, Any]:
    """Return an object's state: a dict for its attributes and for its slots, and a list for anything else."""
    if isinstance(x, type):
        return {"attributes": {name: each for name, each in vars(x).items() if not name.startswith("__")}}
    if isinstance(x, types.CellType):
        return {"slots": _slots(x, ["cell_contents"])}
    if isinstance(x, np.ndarray) and x.dtype != object:
        return {"array": [x.tobytes()]}
    if isinstance(x, (torch.Generator, random.Random, np.random.RandomState, *_NUMPY_GENERATORS)):
        return {"generator": [_generator_state(x)]}
    parts: dict[str, Any] = {}
    if isinstance(x, _MAPPINGS):
        parts["items"] = [each for item in x.items() for each in item]
    elif isinstance(x, _SEQUENCES):
        parts["items"] = list(x)
    if isinstance(x, WEAK_CONTAINERS):
        return parts
    if hasattr(type(x), "__dictoffset__") and type(x).__dictoffset__:
        parts["attributes"] = {name: each for name, each in vars(x).items() if not name.startswith("__")}
    members = (item for kind in type(x).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items())
    if slots := [name for name, each in members if isinstance(each, types.MemberDescriptorType)]:
        parts["slots"] = _slots(x, slots)
    return parts or _opaque(x)


def _slots(x: object, names: Iterable[str]) -> dict[str, Any]:
    values = {}
    for name in names:
        try:
            values[name] = getattr(x, name)
        except (AttributeError, ValueError):  # The slot or the cell is empty.
            continue
    return values


def _opaque(x: object) -> dict[str, Any]:
    """An object of a built-in type, such as an iterator, shows its state only in its pickle."""
    try:
        return {"opaque": [cloudpickle.dumps(x)]}
    except (TypeError, pickle.PicklingError):
        return {}


def _generator_state(x: Any) -> bytes:
    if isinstance(x, torch.Generator):
        return x.get_state().numpy().tobytes()
    if isinstance(x, _NUMPY_GENERATORS):
        return pickle.dumps(getattr(x, "bit_generator", x).state)
    return pickle.dumps(x.getstate() if isinstance(x, random.Random) else x.get_state())


def _set_generator(x: Any, state: bytes) -> None:
    if isinstance(x, torch.Generator):
        x.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(x, _NUMPY_GENERATORS):
        getattr(x, "bit_generator", x).state = pickle.loads(state)
    else:
        (x.setstate if isinstance(x, random.Random) else x.set_state)(pickle.loads(state))


class RandomState(NamedTuple):
    """The state of every global generator."""

    python: Any
    numpy: Any
    cpu: bytes
    gpu: bytes | None

    @classmethod
    def capture(cls, device: torch.device) -> "RandomState":
        gpu = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else None
        numpy = pickle.dumps(np.random.get_state())
        return cls(pickle.dumps(random.getstate()), numpy, _generator_state(torch.default_generator), gpu)

    def apply(self, device: torch.device) -> None:
        random.setstate(pickle.loads(self.python))
        np.random.set_state(pickle.loads(self.numpy))
        _set_generator(torch.default_generator, self.cpu)
        if self.gpu and device.type == "cuda":
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(self.gpu), dtype=torch.uint8), device)
