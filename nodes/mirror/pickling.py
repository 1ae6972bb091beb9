"""Copy objects between the caller and the workers, with plugins' code by value.

A plugin's module cannot be imported by name, and importing it would give fresh state. Each copy can be
traced back to its original through the two memos, which number the objects alike.
"""

import copyreg
import functools
import importlib
import io
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from wan_sp.nodes.mirror import triton_kernels
from wan_sp.nodes.mirror.functions import CODE_TYPES, FunctionReducer, Globals, fill
from wan_sp.nodes.mirror.policy import Policy
from wan_sp.nodes.mirror.stand_ins import (
    CachedFunction,
    CallersMethod,
    PluginsSys,
    StandIn,
    Unsent,
)
from wan_sp.nodes.mirror.state import ATOMS, WEAK_CONTAINERS

_PROTOCOL = 4  # Under 5 an array shares its memory with a buffer, which would count as a second object.
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__file__")
_CACHED = type(functools.cache(len))
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_OF_THREADS = ("threading", "queue", "concurrent.futures.thread", "concurrent.futures._base")
"""A copy of one of these modules' objects would be cut off from the threads that it serves."""


class Copier(cloudpickle.Pickler):
    """Pickles one message.

    Args:
        reference: Returns the key by which the other side knows an object, or None to copy it.
        stand_ins: As for `FunctionReducer`.
    """

    def __init__(
        self, policy: Policy, reference: Callable[[Any], Hashable | None], stand_ins: Collection[StandIn] = ()
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self._policy, self._reference = policy, reference
        self.plugin_files: set[str] = set()
        self.cached_functions: dict[int, Any] = {}
        self.functions = FunctionReducer(policy, stand_ins)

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
        if kind in CODE_TYPES:
            return self.functions.reduce(x)
        if kind is types.MethodType:
            return self._reduce_method(x)
        if kind is weakref.ref:  # Its callback would only tidy up in this process.
            return _weak_reference, (x(),)
        if kind in WEAK_CONTAINERS:
            return kind, (), list(x.items() if hasattr(x, "items") else x), None, None, _update
        if kind is types.BuiltinMethodType and isinstance(x.__self__, _LOCKS):
            return Unsent, (f"a {type(x.__self__).__qualname__}",)
        if kind is _CACHED and self.functions.is_plugins(x.__wrapped__):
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
        if isinstance(x, (types.ModuleType, Globals)):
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
                kind
                for kind in type(x).__mro__
                if not self.functions.goes_by_value(sys.modules.get(kind.__module__))
            )
            return StandIn, (frozenset(dir(x)), None, kind), sent, None, None, fill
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
            return _class_method, (owner, name, function if self.functions.is_plugins(function) else None)
        return _method, (function, owner)

    def _reduce_module(self, module: Any) -> Any:
        if module is sys:
            return PluginsSys, ()
        if isinstance(module, types.ModuleType) and not self.functions.goes_by_value(module):
            return _module, (module.__name__,)
        names = vars(module)
        self.plugin_files.add(str(names.get("__file__")))
        asked_for = {name: names[name] for name in sorted(self._policy.asked_for.get(id(module), ()))}
        about = {name: names[name] for name in _MODULE_ATTRIBUTES if name in names}
        return StandIn, (frozenset(names), about), asked_for, None, None, fill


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
    return Tensor.as_subclass, (x.as_subclass(Tensor), type(x)), vars(x), None, None, fill


# What builds the copies.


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
