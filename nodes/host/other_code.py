"""Find what plugins have changed in ComfyUI and in libraries, beyond the modules that a model is built from.

Packs replace many of those functions as they are imported, and no forward calls most of them. So a worker
gets in the place of each an object that ends the forward if it is used. What merges weights goes as it is,
and so does data that holds no code of theirs.
"""

import re
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from wan_sp.nodes.comfy.forward import MERGING_CODE, PROCESS_CODE
from wan_sp.nodes.common import watched
from wan_sp.nodes.host import other_libraries, plugins
from wan_sp.nodes.mirror.baseline import Baseline, Deltas, Marks
from wan_sp.nodes.mirror.stand_ins import Unsent, describe
from wan_sp.nodes.mirror.state import ATOMS, Delta, set_attributes
from wan_sp.sp_backend.torch_internals import tree_leaves

_OF_THE_HOST = re.compile(
    r"device$|memory|load|cache$|stream|pin_|interrupt|vram|progress|dlpack", re.IGNORECASE
)
"""The names of what manages devices and memory, which a worker does in its own way."""
_MERGE_TO_DEVICE = "patch_weight_to_device"


class OtherCode:
    def __init__(self, fresh: Marks, models_code: Collection[Hashable]) -> None:
        """`fresh` are a worker's marks of ComfyUI's other code."""
        self._fresh, self._watched = fresh, {*fresh, *models_code}
        self._in_libraries: Deltas = {}
        code = watched.code_of({path[0] for path in fresh})  # type: ignore[index]
        self._baseline = Baseline(code, fresh, self._counts)

    def search_libraries(self) -> None:
        self._in_libraries = {}
        for path, name, x in other_libraries.replaced_functions(self._watched):
            if watched.is_code_state(path, name, x) and not _OF_THE_HOST.search(name):
                self._in_libraries.setdefault(path, Delta({}, [])).put[name] = _tripwire(path, name, x)

    def deltas(self) -> Deltas:
        """Return what a worker's namespaces need, to behave as these do or else refuse."""
        found = dict(self._in_libraries)
        for path, delta in self._baseline.deltas().items():
            if put := {name: _for_workers(path, name, x) for name, x in delta.put.items()}:
                found[path] = Delta(put, [])
        return found

    def restore(self, deltas: Deltas) -> None:
        """Make here the changes that a forward has made, but for those to a worker's own bookkeeping."""
        for path in deltas.keys() & self._baseline.namespaces.keys():
            put = {name: x for name, x in deltas[path].put.items() if self._counts(path, name, x)}
            set_attributes(self._baseline.namespaces[path], Delta(put, deltas[path].gone))

    def _counts(self, path: Any, name: str, value: object) -> bool:
        if not watched.is_code_state(path, name, value):
            return False
        if name not in self._fresh[path]:
            return True
        if _OF_THE_HOST.search(name) and name != _MERGE_TO_DEVICE:
            return False
        return plugins.is_plugins_code(value) if _is_code(value) else not path[0].startswith(PROCESS_CODE)


def for_merging(deltas: Deltas) -> Deltas:
    """Return those of the code that merges patches into weights."""
    return {path: delta for path, delta in deltas.items() if _merges(path)}


def _merges(path: Any) -> bool:
    return bool(path[0].startswith(MERGING_CODE))


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, (staticmethod, classmethod, property))


def _for_workers(path: Any, name: str, value: object) -> object:
    leaves = [value] if _is_code(value) else tree_leaves(value)
    if _merges(path) or not any(plugins.is_plugins_code(x) for x in leaves if type(x) not in ATOMS):
        return value
    return _tripwire(path, name, value)


def _tripwire(path: Any, name: str, value: object) -> "_NotSent":
    which = f"is now {describe(value)}" if _is_code(value) else "holds a plugin's code"
    return _NotSent(f"{'.'.join(path)}.{name}, which {which},")


class _NotSent(NamedTuple):
    """Arrives in a worker as an `Unsent`."""

    what: str

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Unsent, (self.what,)
