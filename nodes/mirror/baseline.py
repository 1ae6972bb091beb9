"""Find how the caller's layers, classes and modules differ from fresh ones, and make a worker's match.

Each is a namespace: an object whose `vars` are compared, under a key that both processes know it by.
"""

import types
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from wan_sp.nodes.mirror.state import ATOMS, Delta, delta_of, is_same, set_attributes
from wan_sp.nodes.mirror.tensors import SMALL_BYTES
from wan_sp.sp_backend.torch_internals import HOOK_DICTS, MEMBER_DICTS
from wan_sp.weights.edits import bytes_of

Namespaces = Mapping[Hashable, Any]
Marks = dict[Hashable, dict[str, Hashable]]
Deltas = dict[Hashable, Delta]
IsWatched = Callable[[Hashable, str, Any], bool]
"""Whether an attribute counts, given its namespace's key, its name and its value."""

_DEPTH = 3
_ABSENT = object()


def mark(x: Any, depth: int = _DEPTH) -> Hashable:
    """Describe a value so that it can be compared between processes."""
    kind = type(x)
    if kind in ATOMS:
        return kind.__name__, repr(x)
    if isinstance(x, (staticmethod, classmethod, types.MethodType, property)):
        return mark(x.fget if isinstance(x, property) else x.__func__, depth)
    if kind is types.FunctionType:
        return x.__code__.co_filename, x.__code__.co_firstlineno, mark(vars(x).get("__wrapped__"), depth - 1)
    if isinstance(x, (type, types.BuiltinFunctionType, types.ModuleType)):
        return getattr(x, "__module__", None), x.__name__
    inside: Hashable = None
    if kind is Tensor and x.nbytes <= SMALL_BYTES and not x.is_meta:
        inside = zlib.crc32(bytes_of(x.cpu()).numpy().tobytes())
    elif depth > 0 and isinstance(x, (list, tuple)):
        inside = tuple(mark(each, depth - 1) for each in x)
    elif depth > 0 and isinstance(x, dict):
        inside = tuple((str(key), mark(each, depth - 1)) for key, each in x.items())
    elif depth == _DEPTH and not (isinstance(x, Tensor) or callable(x)) and hasattr(x, "__dict__"):
        inside = mark(vars(x), 1)
    return kind.__name__, inside


def marks_of(namespaces: Namespaces, is_watched: IsWatched) -> Marks:
    return {
        key: {name: mark(x) for name, x in _attributes(space).items() if is_watched(key, name, x)}
        for key, space in namespaces.items()
    }


class Baseline:
    """The caller's namespaces, and the marks that a worker took of its fresh ones."""

    def __init__(self, namespaces: Namespaces, fresh: Marks, is_watched: IsWatched) -> None:
        self.namespaces = {key: space for key, space in namespaces.items() if key in fresh}
        self._fresh, self._is_watched = fresh, is_watched
        self._clean: dict[Hashable, dict[str, Any]] = {key: {} for key in self.namespaces}
        """The values that were found to be as fresh. Marking is slow, so they are then known by identity."""

    def deltas(self) -> Deltas:
        """Return what a fresh namespace needs to become like each that differs."""
        deltas = {}
        for key, space in self.namespaces.items():
            now, clean, fresh = _attributes(space), self._clean[key], self._fresh[key]
            put = {}
            for name, x in now.items():
                if _is_unchanged(clean.get(name, _ABSENT), x) or not self._is_watched(key, name, x):
                    continue
                if self._is_fresh(key, name, x):
                    clean[name] = x.copy() if isinstance(x, (dict, list, set)) else x
                else:
                    put[name] = x
            gone = [name for name in fresh if name not in now]
            if put or gone:
                deltas[key] = Delta(put, gone)
        return deltas

    def _is_fresh(self, key: Hashable, name: str, x: Any) -> bool:
        space = self.namespaces[key]
        if type(x) is types.MethodType and x.__self__ is space:  # Undoing a patch leaves the method there.
            return x.__func__ is getattr(type(space), name, None)
        if name == "_modules" and isinstance(space, nn.Module):
            known = (self.namespaces.get(f"{key}.{child}".lstrip(".")) for child in x)
            if not all(map(is_same, known, x.values())):
                return False
        return self._fresh[key].get(name) == mark(x)


@contextmanager
def applied(namespaces: Namespaces, deltas: Deltas, is_watched: IsWatched) -> Iterator[Callable[[], Deltas]]:
    """Give a worker's namespaces the caller's differences, and afterwards undo them and all later changes.

    It yields a function that returns the later changes.
    """
    fresh = {key: _attributes(space) for key, space in namespaces.items()}
    for key, space in namespaces.items():
        put, gone = deltas.get(key, ({}, []))
        if isinstance(space, nn.Module):  # Copies, in which a change shows, and can be dropped.
            own = {name: fresh[key][name].copy() for name in (*MEMBER_DICTS, *HOOK_DICTS)}
            hooks = {name: own[name] | _renumbered(put[name]) for name in HOOK_DICTS if name in put}
            put = own | put | hooks
        set_attributes(space, Delta(put, gone))
    before = {key: _attributes(space, copies=True) for key, space in namespaces.items()}

    def changes() -> Deltas:
        found = {}
        for key, space in namespaces.items():
            now, old = _attributes(space), before[key]
            put = {name: x for name, x in now.items() if not _is_unchanged(old.get(name, _ABSENT), x)}
            put = {name: x for name, x in put.items() if is_watched(key, name, x)}
            gone = [name for name in old if name not in now and is_watched(key, name, old[name])]
            if put or gone:
                found[key] = Delta(put, gone)
        return found

    try:
        yield changes
    finally:
        for key, space in namespaces.items():
            now = _attributes(space)
            if undoing := delta_of(now, fresh[key]):
                put = {
                    name: x
                    for name, x in undoing.put.items()
                    if name in HOOK_DICTS or is_watched(key, name, x)
                }
                gone = [name for name in undoing.gone if is_watched(key, name, now[name])]
                set_attributes(space, Delta(put, gone))


def _attributes(space: Any, copies: bool = False) -> dict[str, Any]:
    attributes = dict(vars(space))
    if isinstance(space, nn.Module):
        attributes["__class__"] = type(space)
        if copies:
            attributes |= {name: attributes[name].copy() for name in (*MEMBER_DICTS, *HOOK_DICTS)}
    return attributes


def _is_unchanged(old: Any, new: Any) -> bool:
    """Whether `new` is `old`, or a container with the same contents."""
    if is_same(old, new):
        return True
    if type(old) is not type(new) or not isinstance(new, (dict, list, set)) or len(old) != len(new):
        return False
    if isinstance(new, dict):
        return list(old) == list(new) and all(map(is_same, old.values(), new.values()))
    return old == new if isinstance(new, set) else all(map(is_same, old, new))


def _renumbered(hooks: Mapping[int, Any]) -> dict[int, Any]:
    """Give the caller's hooks numbers that none of the worker's own has."""
    return {-1 - number: hook for number, hook in hooks.items()}
