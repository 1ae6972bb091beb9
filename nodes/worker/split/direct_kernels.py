"""Split the attention kernels that a node's patch calls itself, going round ComfyUI's attention function.

Such a kernel is a function whose first parameters are named for queries, keys and values. Given split tokens,
it is first tried on a few made-up ones. If it gives attention and keeps no state, it is treated as a node's
override is. Any other function gets the split tensors, as all code does.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from wan_sp.nodes.mirror.stand_ins import describe
from wan_sp.nodes.worker.split.attention import attend_foreign
from wan_sp.nodes.worker.split.context import current_context
from wan_sp.nodes.worker.split.probes import Site
from wan_sp.ops.attention import FLASH, FLASH_3, SAGE
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.sharded.tensor import is_split

Function = Callable[..., Any]

_PARAMETERS = (("q", "k", "v"), ("query", "key", "value"), ("qkv",))
_LIBRARIES = (SAGE.module, FLASH.module, FLASH_3.module)


class PluginCode(NamedTuple):
    """The code of nodes that came with a forward. Its attention is called more often than on one device."""

    modules: Iterable[object] = ()
    guard: Callable[[Function], Function] = lambda function: function
    """Wraps a function, so that the forward is refused if it keeps state."""
    on_trial: Callable[[Function], Function] = lambda function: function
    """Wraps a function, so that it returns None if it has changed any state, and leaves none changed."""


@contextmanager
def splitting(plugins: PluginCode, run: tuple[Hashable, ...]) -> Iterator[None]:
    """Wrap the kernels among the globals of these plugins, and of the libraries of kernels."""
    with ExitStack() as stack:
        # A library that is broken stands as None among the modules.
        for module in (*plugins.modules, *filter(None, map(sys.modules.get, _LIBRARIES))):
            for name, function in list(vars(module).items()):
                if count := _tensor_parameters(function):
                    wrapper = _split_aware(function, count, plugins, run)
                    stack.enter_context(patch_attr(module, name, wrapper, keep_replacement=True))
        yield


def _tensor_parameters(function: object) -> int:
    """Return how many parameters hold the three tensors, or 0 if this is not like a kernel."""
    if type(function) is not types.FunctionType or not hasattr(inner := inspect.unwrap(function), "__code__"):
        return 0
    names = inner.__code__.co_varnames[: inner.__code__.co_argcount]
    is_like_comfyuis = "heads" in names
    return next((len(x) for x in _PARAMETERS if names[: len(x)] == x and not is_like_comfyuis), 0)


def _split_aware(function: Function, count: int, plugins: PluginCode, run: tuple[Hashable, ...]) -> Function:
    name, guarded, on_trial = describe(function), plugins.guard(function), plugins.on_trial(function)

    @functools.wraps(function)
    def attention(*args: Any, **kwargs: Any) -> Any:
        context = None if torch.compiler.is_compiling() else current_context()
        tensors, others = args[0] if count == 1 and args else args[:count], args[count:]
        if not (context and context.may_split and _are_inputs(tensors, [*others, *kwargs.values()])):
            return function(*args, **kwargs)
        split_axis = tensors[0].axis
        axis = 3 - split_axis if tensors[0].sharding.origin else split_axis  # That of the tokens.

        def site_of(wrapped: Function) -> Site:
            def kernel(*inputs: Any) -> Any:
                qkv = [x.transpose(1, axis) for x in inputs[:3]]
                output = wrapped(*([qkv] if count == 1 else qkv), *others, **kwargs)
                return output.transpose(1, axis) if getattr(output, "ndim", 0) == 4 else None

            return Site(kernel, name, run, None)

        q, k, v = (x.transpose(1, axis) for x in tensors)
        settings = axis, repr((others, kwargs))
        context.on_regroup()  # A compiled block could not repeat this exchange.
        with context.having(is_in_kernel=True):
            if context.prober.is_attention(site_of(on_trial), q, settings):
                return attend_foreign(context, site_of(guarded), q, k, v, None).transpose(1, axis)
        return function(*args, **kwargs)

    return attention


def _are_inputs(tensors: Any, others: Iterable[object]) -> bool:
    """Whether these are split queries with their keys and values, and all other arguments are plain values.

    The tokens may come before the heads or after them.
    """
    if type(tensors) not in (list, tuple) or [getattr(x, "ndim", 0) for x in tensors] != [4, 4, 4]:
        return False
    are_plain = all(isinstance(x, (int, float, str, torch.dtype, types.NoneType)) for x in others)
    return are_plain and is_split(tensors[0]) and tensors[0].axis in (1, 2)
