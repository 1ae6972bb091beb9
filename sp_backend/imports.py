"""Import the real libraries although plugins have put their own folders at the front of `sys.path`.

A plugin's `random.py` or `utils.py` is harmless in a process that has already imported the module of that
name. A fresh worker with the same `sys.path` would get the plugin's.
"""

import gc
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

broken_modules: set[str] = set()
"""Optional packages that failed to import in this process. Its workers treat them as not installed."""


def module_homes() -> dict[str, list[str]]:
    """Return the folders in which this process found each top-level module outside the standard library."""
    homes = {}
    for name, module in sys.modules.copy().items():
        if not name.isidentifier() or name in sys.stdlib_module_names:
            continue
        spec = inspect.getattr_static(module, "__spec__", None)  # A lazy module would load itself.
        if isinstance(spec, ModuleSpec) and spec.name == name:
            file = [spec.origin] if spec.has_location and spec.origin else []
            places = spec.submodule_search_locations or file
            homes[name] = [str(Path(place).parent) for place in places]
    return homes


class PreferringFinder:
    """Finds a top-level module in its `homes`, or else in the `trusted` folders, before `sys.path` is tried.

    It is active from `install`, or within a `with` block.
    """

    def __init__(self, trusted: Sequence[str], homes: Mapping[str, Sequence[str]] | None = None) -> None:
        self._trusted, self._homes = list(trusted), homes or {}
        self._path_before = set(sys.path)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if path is not None:
            return None
        if not (spec := PathFinder.find_spec(name, self._homes.get(name, []))):
            spec = PathFinder.find_spec(name, self._trusted)
            if not (spec and spec.loader):  # A bare folder yields to a module anywhere.
                return None
        return PathFinder.find_spec(name, self._added_inside(spec)) or spec

    def _added_inside(self, package: ModuleSpec) -> list[str]:
        """Return a package's folders that are new on the path. OpenCV adds one, and imports its own name."""
        added = [Path(str(folder)).resolve() for folder in sys.path if folder not in self._path_before]
        own = (Path(folder).resolve() for folder in package.submodule_search_locations or () if added)
        return [str(folder) for home in own for folder in added if folder.is_relative_to(home)]

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    __enter__ = install

    def __exit__(self, *exc_info: object) -> None:
        sys.meta_path.remove(self)


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Import large libraries without the garbage collector, and keep all that exists then out of its way.

    Its passes would take a seventh of the time, and each full one would later stall the launches. Objects
    that are alive at the end of the block are never collected from a cycle, so use it only in a new worker.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
