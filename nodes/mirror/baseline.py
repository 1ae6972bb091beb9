"""Find how the caller's layers, classes and modules differ from fresh ones, and make a worker's match.

Each is a namespace: an object whose `vars` are compared, under a key that both processes know it by.
"""

import itertools
import logging
import operator
import types
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from wan_sp.nodes.mirror.state import ATOMS, Delta, delta_of, is_same, set_attributes
from wan_sp.sp_backend.torch_internals import HOOK_DICTS, MEMBER_DICTS
from wan_sp.weights.edits import bytes_of

Namespaces = Mapping[Hashable, Any]
Marks = dict[Hashable, dict[str, Hashable]]
Deltas = dict[Hashable, Delta]
IsWatched = Callable[[Hashable, str, Any], bool]
"""Whether an attribute counts, given its namespace's key, its name and its value."""

_DEPTH = 4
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
    if kind is Tensor and not x.is_meta:
        inside = zlib.crc32(bytes_of(x.cpu()).numpy().data)
    elif depth > 0 and isinstance(x, (list, tuple)):
        inside = tuple(mark(each, depth - 1) for each in x)
    elif depth > 0 and isinstance(x, dict):
        inside = tuple((str(key), mark(each, depth - 1)) for key, each in x.items())
    elif depth > 0 and isinstance(x, (set, frozenset)):
        inside = frozenset(mark(each, 0) for each in x)
    elif depth > 0 and _is_plain_object(x):
        inside = mark(vars(x), depth)
    return kind.__name__, inside


def _is_plain_object(x: object) -> bool:
    return not (isinstance(x, (Tensor, types.ModuleType, logging.Logger)) or callable(x)) and hasattr(
        x, "__dict__"
    )


def is_settled(x: object, depth: int = 1) -> bool:
    """Whether it keeps its mark for as long as it is the same object, or a container of the same ones."""
    if isinstance(x, (tuple, frozenset)):
        return all(is_settled(each, 0) for each in x)
    if isinstance(x, (dict, list, set)):
        return depth > 0 and all(is_settled(each, 0) for each in (x.values() if isinstance(x, dict) else x))
    return not (type(x) is Tensor or _is_plain_object(x))


def marks_of(namespaces: Namespaces, is_watched: IsWatched) -> Marks:
    return {
        key: {name: mark(x) for name, x in _attributes(space).items() if is_watched(key, name, x)}
        for key, space in namespaces.items()
    }


class _Seen(NamedTuple):
    """A namespace as it was last looked at. Marking is slow, so most of it is then known by identity."""

    kind: type
    values: list[Any]
    empty: list[Any]
    filled: list[tuple[Any, Any]]
    """The containers that were as fresh: the empty ones, and the others with their copies."""
    doubtful: dict[str, Any]
    """What differs, or may come to differ inside."""
    gone: list[str]

    def is_of(self, space: object, now: Mapping[str, Any]) -> bool:
        return (
            type(space) is self.kind
            and len(now) == len(self.values)
            and all(map(operator.is_, now.values(), self.values))
            and not any(self.empty)
            and all(itertools.starmap(_is_unchanged, self.filled))
        )


class Baseline:
    """The caller's namespaces, and the marks that a worker took of its fresh ones."""

    def __init__(self, namespaces: Namespaces, fresh: Marks, is_watched: IsWatched) -> None:
        self.namespaces = {key: space for key, space in namespaces.items() if key in fresh}
        self._fresh, self._is_watched = fresh, is_watched
        self._seen: dict[Hashable, _Seen] = {}

    def deltas(self) -> Deltas:
        """Return what a fresh namespace needs to become like each that differs."""
        deltas = {}
        for key, space in self.namespaces.items():
            seen, now = self._seen.get(key), vars(space)
            if seen is None or not seen.is_of(space, now):
                seen = self._seen[key] = self._look_at(key)
            elif not (seen.doubtful or seen.gone):
                continue
            put = {name: x for name, x in seen.doubtful.items() if not self._is_fresh(key, name, x)}
            if put or seen.gone:
                deltas[key] = Delta(put, seen.gone)
        return deltas

    def _look_at(self, key: Hashable) -> "_Seen":
        space = self.namespaces[key]
        now = _attributes(space)
        counted = {name: x for name, x in now.items() if self._is_watched(key, name, x)}
        doubtful = {
            name: x for name, x in counted.items() if not (is_settled(x) and self._is_fresh(key, name, x))
        }
        containers = [
            x for name, x in counted.items() if isinstance(x, (dict, list, set)) and name not in doubtful
        ]
        return _Seen(
            type(space),
            list(vars(space).values()),
            [x for x in containers if not x],
            [(x, x.copy()) for x in containers if x],
            doubtful,
            [name for name in self._fresh[key] if name not in now],
        )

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
