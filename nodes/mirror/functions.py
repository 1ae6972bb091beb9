"""Pickle functions by value, so that those which shared closure cells or globals still do.

cloudpickle would give each its own. Of a plugin's module, a function brings only what its code names.
"""

import dis
import functools
import marshal
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from wan_sp.nodes.mirror.policy import Policy
from wan_sp.nodes.mirror.stand_ins import IMPORTS, StandIn, absolute_name

CODE_TYPES = (types.FunctionType, types.CodeType, types.CellType)


class Globals:
    """Holds the globals of a function that belongs to no module."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class FunctionReducer:
    """Reduces the functions of one message.

    Args:
        stand_ins: In a worker, those that it was sent. Functions that it has made may have them as globals.
    """

    def __init__(self, policy: Policy, stand_ins: Collection[StandIn]) -> None:
        self._policy = policy
        self._scopes: dict[int, Any] = {id(vars(each)): each for each in stand_ins}
        self.calls_id = False
        """Whether any function that was copied may call `id`."""

    def reduce(self, x: Any) -> Any:
        """Reduce an object of `CODE_TYPES`, or return NotImplemented if its name will do."""
        if type(x) is types.CodeType:
            return _code, (marshal.dumps(x),)
        if type(x) is types.CellType:
            return _new_cell, (), _contents(x), None, None, _fill_cell
        return NotImplemented if self._is_importable(x) else self._reduce_function(x)

    def goes_by_value(self, module: object) -> bool:
        if not isinstance(module, types.ModuleType):
            return isinstance(module, Globals)
        return sys.modules.get(module.__name__) is not module or self._policy.is_plugins(module)

    def _scope_of(self, function: Any) -> Any:
        names = function.__globals__
        if id(names) not in self._scopes:
            module = sys.modules.get(names.get("__name__"))
            self._scopes[id(names)] = module if getattr(module, "__dict__", None) is names else Globals(names)
        return self._scopes[id(names)]

    def is_plugins(self, function: Any) -> bool:
        return hasattr(function, "__globals__") and self.goes_by_value(self._scope_of(function))

    def _is_importable(self, function: types.FunctionType) -> bool:
        """Whether its name finds it, and would in a fresh process. A patch may have borrowed the name."""
        found: Any = sys.modules.get(function.__module__)
        if found is None or self.goes_by_value(found) or self.is_plugins(function):
            return False
        for name in function.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is function

    def _reduce_function(self, function: types.FunctionType) -> Any:
        scope, closure = self._scope_of(function), function.__closure__
        names, imported = _names_in(function.__code__)
        imports = dict(self._imports(imported, function.__globals__)) if self.goes_by_value(scope) else {}
        held = (x for cell in closure or () for x in _contents(cell))
        # Of each plugin module that it can reach, it gets the attributes that its code names.
        waiting, reached = [x for x in (scope, *imports.values(), *held) if self.goes_by_value(x)], {}
        while waiting:
            if id(module := waiting.pop()) not in reached:
                used = {name: vars(module)[name] for name in names if name in vars(module)}
                reached[id(module)] = module, used
                waiting += [x for x in used.values() if self.goes_by_value(x)]
        about = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__")
        attributes = {name: getattr(function, name) for name in about} | vars(function)
        self.calls_id |= "id" in names
        roots = (
            *(x for _, used in reached.values() for x in used.values()),
            *(sys.modules.get(x.partition(".")[0]) for x, _ in imported),
        )
        state = (
            attributes,
            list(reached.values()),
            imports,
            self._libraries(roots, {*names, *(part for x, _ in imported for part in x.split("."))}),
        )
        return _new_function, (function.__code__, scope, closure), state, None, None, _fill_function

    def _libraries(self, roots: Iterable[Any], names: Collection[str]) -> list[types.ModuleType]:
        """Return the modules that code with these names can reach from `roots`. A worker imports them."""
        found, waiting = list[types.ModuleType](), list(roots)
        while waiting:
            if type(x := waiting.pop()) is types.ModuleType and x not in found and not self.goes_by_value(x):
                found.append(x)
                waiting += [sys.modules.get(f"{x.__name__}.{name}") for name in names if name in vars(x)]
        return found

    def _imports(self, imported: Collection[tuple[str, int]], scope: Mapping[str, Any]) -> Iterator[Any]:
        """Yield the plugin modules that these import statements name, if loading them was tried."""
        for name, level in imported:
            absolute = absolute_name(name, level, scope) if scope.get("__package__") or not level else name
            for each in dict.fromkeys([absolute, absolute.partition(".")[0]] if not level else [absolute]):
                if each in self._policy.import_errors:
                    yield each, self._policy.import_errors[each]
                elif self.goes_by_value(sys.modules.get(each)):
                    yield each, sys.modules[each]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[tuple[str, int], ...]]:
    """Return the globals and attributes that some code names, and its imports with their levels."""
    names = {name for name in code.co_names if not name.startswith("__")}
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    statements = zip(instructions, instructions[2:], strict=False)
    imports = {(each.argval, level.argval) for level, each in statements if each.opname == "IMPORT_NAME"}
    for inner_names, inner_imports in (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        names.update(inner_names)
        imports.update(inner_imports)
    return tuple(sorted(names)), tuple(sorted(imports))


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


# What builds the copies.


@functools.lru_cache(maxsize=4096)
def _code(marshalled: bytes) -> types.CodeType:
    return marshal.loads(marshalled)


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    for each in contents:
        cell.cell_contents = each


def _new_function(code: types.CodeType, scope: Any, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(scope), closure=closure)


def _fill_function(function: types.FunctionType, state: Any) -> None:
    attributes, reached, imports, _ = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for module, names in reached:
        fill(module, names)
    if imports:
        function.__globals__[IMPORTS].update(imports)


def fill(target: Any, attributes: Mapping[str, Any]) -> None:
    vars(target).update(attributes)
