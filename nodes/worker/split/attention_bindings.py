"""Rebind ComfyUI's attention functions in a worker, so that split tokens reach them through Ulysses."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
from torch import Tensor

from wan_sp.nodes.comfy import rebinding
from wan_sp.nodes.comfy.attention import KERNELS
from wan_sp.nodes.worker.split import (
    kitchen_rules,  # noqa: F401 - the first registers its operators
)
from wan_sp.nodes.worker.split.attention import split_aware

Function = Callable[..., Any]

_DEFAULT_NAMES = ("optimized_attention", "optimized_attention_masked")


_DENSE = {*KERNELS.values(), "attention_basic", "attention_sub_quad", "attention_split", "attention3_sage"}
_DENSE |= {"attention_comfy_kitchen_int8"}
"""The kernels for which neither a token's place nor a head's matters. Any other is probed, as a node's is."""


_stock: dict[Function, Function] = {}
"""The function that each of our wrappers of attention has replaced."""


_holders: list[dict[str, Any]] = []
"""The globals of the modules that call the default attention."""


@functools.cache
def install() -> None:
    """Rebind the names for good. Nodes' functions import them from ComfyUI too, so they get ours."""
    default = comfy_attention.optimized_attention
    named = (x for name, x in vars(comfy_attention).items() if name.startswith("attention") and callable(x))
    wrappers = {
        kernel: split_aware(
            kernel, _kernel_named if kernel is default else None, kernel.__name__ not in _DENSE
        )
        for kernel in {default, *named}
    }
    _stock.update({wrapper: kernel for kernel, wrapper in wrappers.items()})
    _holders.extend(scope for scope in rebinding.scopes() if any(name in scope for name in _DEFAULT_NAMES))
    rebinding.replace_functions(wrappers, getattr(comfy_attention, "REGISTERED_ATTENTION_FUNCTIONS", {}))


@contextmanager
def replacements_as_kernels(guard: Callable[[Function], Function]) -> Iterator[None]:
    """Wrap any function that a node has put in the place of the default attention."""
    found = [(scope, name) for scope in _holders for name in _DEFAULT_NAMES if name in scope]
    replaced = [(scope, name, scope[name]) for scope, name in found if not _is_ours(scope[name])]
    wrappers = [split_aware(guard(function), is_foreign=True) for _, _, function in replaced]
    for (scope, name, _), wrapper in zip(replaced, wrappers, strict=True):
        scope[name] = wrapper
    try:
        yield
    finally:
        for (scope, name, function), wrapper in zip(replaced, wrappers, strict=True):
            if scope.get(name) is wrapper:
                scope[name] = function


def _is_ours(function: Any) -> bool:
    return any(function is wrapper for wrapper in _stock)


@functools.cache
def _kernel_named(name: str) -> Function:
    """Return the kernel that the settings name."""
    if name == "_flash_3":
        return comfy_attention.wrap_attn(_flash_attention_3)
    if name == "xformers":  # ComfyUI imports it only if it is the default.
        importlib.import_module("xformers.ops")
        comfy_attention.xformers = sys.modules["xformers"]
    return _stock_named(KERNELS[name])


def _stock_named(name: str) -> Function:
    return next(kernel for kernel in _stock.values() if kernel.__name__ == name)


def _flash_attention_3(q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
    """FlashAttention 3, which ComfyUI lacks, with the signature of its kernels. It takes no mask."""
    if args or kwargs.get("mask") is not None:
        return _stock_named(KERNELS["native"])(q, k, v, heads, *args, **kwargs)
    size = q.shape[-1] // heads
    q, k, v = (
        x.transpose(1, 2) if kwargs.get("skip_reshape") else x.unflatten(2, (-1, size)) for x in (q, k, v)
    )
    flash = importlib.import_module("flash_attn_interface").flash_attn_func
    output = flash(q, k, v, softmax_scale=kwargs.get("scale"))
    output = output[0] if isinstance(output, tuple) else output  # Older releases add the log-sum-exp.
    return output.transpose(1, 2) if kwargs.get("skip_output_reshape") else output.flatten(2)
