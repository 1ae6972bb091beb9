"""Find the functions that plugins have replaced in libraries other than ComfyUI and Python's own.

It reads every module that is loaded, which takes too long for each forward, so it is done once in a run.
"""

import functools
import re
import sys
import types
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from wan_sp.nodes.host import plugins

_NOT_OF_THE_RESULT = re.compile(r"wan_sp\b|torch\.(_|cuda|distributed|compiler)")
"""The packages that only decide where and how fast a forward runs. The workers themselves call them."""


def replaced_functions(watched: Collection[Hashable]) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Yield each such function, after the path of its module or class and its name there.

    `watched` are the paths of the modules to leave out.
    """
    modules = {name: x for name, x in sys.modules.copy().items() if type(x) is types.ModuleType}
    libraries, scopes = {}, set()
    for name, module in modules.items():
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package == "__main__":
            continue
        if plugins.is_plugins(modules.get(package, module)):
            scopes.add(id(vars(module)))
        elif (name,) not in watched and not _NOT_OF_THE_RESULT.match(name):
            libraries[name] = module
    for path, space in _namespaces(libraries):
        yield from ((path, name, x) for name, x in vars(space).copy().items() if _scope_of(x) in scopes)


def _namespaces(modules: Mapping[str, types.ModuleType]) -> Iterator[tuple[tuple[str, ...], object]]:
    for module, space in modules.items():
        yield (module,), space
        yield from (((module, name), x) for name, x in vars(space).copy().items() if _is_class_of(x, module))


def _is_class_of(x: object, module: str) -> bool:
    return issubclass(type(x), type) and vars(x).get("__module__") == module


def _scope_of(x: Any) -> int | None:
    """Return the `id` of a function's globals. It reads no attribute of another object, which may be lazy."""
    kind = type(x)
    if kind is types.FunctionType:
        return id(x.__globals__)
    if kind is functools.partial:
        return _scope_of(x.func)
    return _scope_of(x.__func__) if kind in (staticmethod, classmethod, types.MethodType) else None
