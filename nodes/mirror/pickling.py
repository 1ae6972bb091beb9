"""Copy objects between the caller and the workers, with plugins' code by value.

A plugin's module cannot be imported by name, and importing it would give fresh state. cloudpickle sends
functions by value, but gives each its own closure cells and globals. Here they stay shared, and each copy
can be traced back to its original through the two memos, which number the objects alike.
"""

import copyreg
import dis
import functools
import importlib
import io
import marshal
import pickle
import sys
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from wan_sp.nodes.mirror import triton_kernels
from wan_sp.nodes.mirror.stand_ins import (
    IMPORTS,
    CachedFunction,
    CallersMethod,
    PluginsSys,
    StandIn,
    Unsent,
    absolute_name,
)
from wan_sp.nodes.mirror.state import ATOMS, WEAK_CONTAINERS

_PROTOCOL = 4  # Under 5 an array shares its memory with a buffer, which would count as a second object.
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__file__")
_CACHED = type(functools.cache(len))
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_OF_THREADS = ("threading", "queue", "concurrent.futures.thread", "concurrent.futures._base")
"""A copy of one of these modules' objects would be cut off from the threads that it serves."""


@dataclass
class Policy:
    """What is copied, and what stays."""

    is_plugins: Callable[[types.ModuleType], bool] = lambda module: False
    """Whether a module goes by value, since a worker should not import it."""
    staying: Mapping[type, Collection[str]] = field(default_factory=dict)
    """Classes whose objects stay in the caller, and the attributes to send before any is asked for."""
    left_out: Collection[str] = ()
    """Attributes of layers that mean nothing in another process."""
    asked_for: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The attributes that workers have asked for, by their owner's id."""
    import_errors: dict[str, ImportError] = field(default_factory=dict)
    cached_calls: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The arguments with which workers have called a cached function, by its id."""


class _Globals:
    """Holds the globals of a function that belongs to no module."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class Copier(cloudpickle.Pickler):
    """Pickles one message.

    Args:
        reference: Returns the key by which the other side knows an object, or None to copy it.
        stand_ins: In a worker, those that it was sent. Functions that it has made may have them as globals.
    """

    def __init__(
        self, policy: Policy, reference: Callable[[Any], Hashable | None], stand_ins: Collection[StandIn] = ()
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self._policy, self._reference = policy, reference
        self.plugin_files: set[str] = set()
        self.cached_functions: dict[int, Any] = {}
        self.calls_id = False
        """Whether any function that was copied may call `id`."""
        self._scopes: dict[int, Any] = {id(vars(each)): each for each in stand_ins}

    def pack(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def copied(self) -> dict[int, Any]:
        """Return the objects that were copied, by their numbers."""
        return dict(self.memo.copy().values())

    def persistent_id(self, x: object) -> Hashable | None:
        return None if type(x) in ATOMS else self._reference(x)

    def reducer_override(self, x: Any) -> Any:
        kind = type(x)
        if kind is types.FunctionType:
            return NotImplemented if self._is_importable(x) else self._reduce_function(x)
        if kind is types.CodeType:
            return _code, (marshal.dumps(x),)
        if kind is types.CellType:
            return _new_cell, (), _contents(x), None, None, _fill_cell
        if kind is types.MethodType:
            return self._reduce_method(x)
        if kind is weakref.ref:  # Its callback would only tidy up in this process.
            return _weak_reference, (x(),)
        if kind in WEAK_CONTAINERS:
            return kind, (), list(x.items() if hasattr(x, "items") else x), None, None, _update
        if kind is types.BuiltinMethodType and isinstance(x.__self__, _LOCKS):
            return Unsent, (f"a {type(x.__self__).__qualname__}",)
        if kind is _CACHED and self._is_plugins(x.__wrapped__):
            calls = self._policy.cached_calls.get(id(x), ())
            self.cached_functions[id(x)] = x
            return (
                CachedFunction,
                (id(x),),
                [(*call, x(*call[0], **call[1])) for call in calls],
                None,
                None,
                _fill_cache,
            )
        if isinstance(x, (types.ModuleType, _Globals)):
            return self._reduce_module(x)
        if isinstance(x, type):
            if (module := sys.modules.get(x.__module__)) and self._policy.is_plugins(module):
                cloudpickle.register_pickle_by_value(module)
            return _with_slots(x, super().reducer_override(x))
        return NotImplemented if kind in self.dispatch_table else self._reduce_instance(x)

    def _reduce_instance(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return _reduce_subclass(x)
        if type(x).__module__ in _OF_THREADS:
            return Unsent, (f"a {type(x).__qualname__}",)
        if triton_kernels.is_kernel(x):
            return triton_kernels.reduce_kernel(x)
        if isinstance(x, torch.Generator):
            return _generator, (x.device, x.get_state().numpy().tobytes())
        if (names := self._sent_names(x)) is not None:
            sent = {name: getattr(x, name) for name in sorted(names) if hasattr(x, name)}
            kind = next(
                kind for kind in type(x).__mro__ if not self._goes_by_value(sys.modules.get(kind.__module__))
            )
            return StandIn, (frozenset(dir(x)), None, kind), sent, None, None, _fill
        if isinstance(x, nn.Module) and not vars(x).keys().isdisjoint(self._policy.left_out):
            state = {
                name: each for name, each in x.__getstate__().items() if name not in self._policy.left_out
            }
            return copyreg.__newobj__, (type(x),), state  # type: ignore[attr-defined]
        try:
            return x.__reduce_ex__(_PROTOCOL)
        except (TypeError, ValueError, RuntimeError, NotImplementedError, pickle.PicklingError):
            return Unsent, (f"a {type(x).__qualname__}",)

    def _sent_names(self, x: object) -> set[str] | None:
        """Return the attributes to send of an object that stays in the caller, or None for any other."""
        for kind, names in self._policy.staying.items():
            if isinstance(x, kind):
                return {*names, *self._policy.asked_for.get(id(x), ())}
        return None

    def _reduce_method(self, method: types.MethodType) -> Any:
        owner, function = method.__self__, method.__func__
        name = getattr(function, "__name__", "")
        if self._sent_names(owner) is not None:
            return CallersMethod, (owner, name)
        if self._reference(owner) and getattr(type(owner), name, None) is function:
            return _class_method, (owner, name, function if self._is_plugins(function) else None)
        return _method, (function, owner)

    def _reduce_module(self, module: Any) -> Any:
        if module is sys:
            return PluginsSys, ()
        if isinstance(module, types.ModuleType) and not self._goes_by_value(module):
            return _module, (module.__name__,)
        names = vars(module)
        self.plugin_files.add(str(names.get("__file__")))
        asked_for = {name: names[name] for name in sorted(self._policy.asked_for.get(id(module), ()))}
        about = {name: names[name] for name in _MODULE_ATTRIBUTES if name in names}
        return StandIn, (frozenset(names), about), asked_for, None, None, _fill

    def _goes_by_value(self, module: object) -> bool:
        if not isinstance(module, types.ModuleType):
            return isinstance(module, _Globals)
        return sys.modules.get(module.__name__) is not module or self._policy.is_plugins(module)

    # Functions.

    def _scope_of(self, function: Any) -> Any:
        names = function.__globals__
        if id(names) not in self._scopes:
            module = sys.modules.get(names.get("__name__"))
            self._scopes[id(names)] = (
                module if getattr(module, "__dict__", None) is names else _Globals(names)
            )
        return self._scopes[id(names)]

    def _is_plugins(self, function: Any) -> bool:
        return hasattr(function, "__globals__") and self._goes_by_value(self._scope_of(function))

    def _is_importable(self, function: types.FunctionType) -> bool:
        """Whether its name finds it, and would in a fresh process. A patch may have borrowed the name."""
        found: Any = sys.modules.get(function.__module__)
        if found is None or self._goes_by_value(found) or self._is_plugins(function):
            return False
        for name in function.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is function

    def _reduce_function(self, function: types.FunctionType) -> Any:
        scope, closure = self._scope_of(function), function.__closure__
        names, imported = _names_in(function.__code__)
        imports = dict(self._imports(imported, function.__globals__)) if self._goes_by_value(scope) else {}
        held = (x for cell in closure or () for x in _contents(cell))
        # Of each plugin module that it can reach, it gets the attributes that its code names.
        waiting, reached = [x for x in (scope, *imports.values(), *held) if self._goes_by_value(x)], {}
        while waiting:
            if id(module := waiting.pop()) not in reached:
                used = {name: vars(module)[name] for name in names if name in vars(module)}
                reached[id(module)] = module, used
                waiting += [x for x in used.values() if self._goes_by_value(x)]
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
            if type(x := waiting.pop()) is types.ModuleType and x not in found and not self._goes_by_value(x):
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
                elif self._goes_by_value(sys.modules.get(each)):
                    yield each, sys.modules[each]


class Reader(pickle.Unpickler):
    """Unpickles one message. `find` returns the object that a `Copier`'s reference stands for."""

    def __init__(self, body: bytes, find: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(body))
        self._find = find

    def persistent_load(self, key: Any) -> Any:
        return self._find(key)

    def copies(self) -> dict[int, Any]:
        """Return the objects that were made, by their originals' numbers."""
        return self.memo.copy()


def is_plain_tensor(x: object) -> bool:
    """Whether it is a tensor that is all of its bytes. A subclass is copied as the tensors inside it."""
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided  # type: ignore[attr-defined]


def _with_slots(kind: type, reduced: Any) -> Any:
    """Give a class that goes by value its slots as it is made. cloudpickle's copy would have a `__dict__`."""
    if "__slots__" not in vars(kind) or reduced is NotImplemented:
        return reduced
    make, arguments, *rest = reduced
    slots = {"__slots__": vars(kind)["__slots__"]}
    return make, tuple(x | slots if type(x) is dict else x for x in arguments), *rest


def _reduce_subclass(x: Any) -> Any:
    if x.layout != torch.strided:
        return x.__reduce_ex__(_PROTOCOL)
    if hasattr(x, "__tensor_flatten__"):
        names, context = x.__tensor_flatten__()
        return type(x).__tensor_unflatten__, (
            {name: getattr(x, name) for name in names},
            context,
            x.shape,
            None,
        )
    return Tensor.as_subclass, (x.as_subclass(Tensor), type(x)), vars(x), None, None, _fill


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
        _fill(module, names)
    if imports:
        function.__globals__[IMPORTS].update(imports)


def _fill(target: Any, attributes: Mapping[str, Any]) -> None:
    vars(target).update(attributes)


def _update(container: Any, items: list[Any]) -> None:
    container.update(items)


def _fill_cache(function: CachedFunction, results: list[Any]) -> None:
    function.results = results


def _method(function: Any, owner: Any) -> types.MethodType:
    return types.MethodType(function, owner)


def _class_method(owner: Any, name: str, plugins: Any) -> types.MethodType:
    """Bind a method of the owner's class as this process has it, unless a plugin has replaced it."""
    return types.MethodType(plugins or getattr(type(owner), name), owner)


def _weak_reference(target: Any) -> "weakref.ref[Any]":
    return weakref.ref(set() if target is None else target)  # The set is freed at once.


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return Unsent(f"the module {name}")


def _generator(device: torch.device, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
