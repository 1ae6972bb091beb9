"""Rebind, in a worker, the names in ComfyUI through which split tokens would reach a kernel."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.ldm.modules.attention as comfy_attention
import comfy.ops
from torch import Tensor, nn

from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.families import linear_layers
from wan_sp.nodes.worker.split import (
    kitchen_rules,  # noqa: F401 - the first registers its operators
    layers,
)
from wan_sp.nodes.worker.split.attention import split_aware
from wan_sp.nodes.worker.split.rebindings import KERNELS, REBINDINGS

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
    # ComfyUI's process has refused any model that needs one that is gone.
    for rebinding in (x for x in REBINDINGS if not comfy_names.missing([x.name, *x.reads])):
        path, _, name = rebinding.name.rpartition(".")
        function = inspect.getattr_static(owner := comfy_names.find(path), name)
        if inspect.ismodule(owner):
            wrappers[function] = rebinding.wrap(function)
        elif isinstance(function, classmethod):
            setattr(owner, name, classmethod(rebinding.wrap(function.__func__)))
        else:
            setattr(owner, name, rebinding.wrap(function))

    modules = [
        vars(module) for name, module in sys.modules.items() if name.startswith(("comfy.", "comfy_extras."))
    ]
    _holders.extend(scope for scope in modules if any(name in scope for name in _DEFAULT_NAMES))
    by_id = {id(function): wrapper for function, wrapper in wrappers.items()}
    for scope in (*modules, getattr(comfy_attention, "REGISTERED_ATTENTION_FUNCTIONS", {})):
        scope.update({name: by_id[id(x)] for name, x in scope.items() if id(x) in by_id})

    _wrap_forward(comfy.ops.disable_weight_init.Linear)


def wrap_linear_classes(modules: Iterable[nn.Module], only_comfyuis: bool) -> None:
    """Rebind `forward` for good in the classes of these modules' linear layers. Loaders make their own."""
    for kind in {type(x) for module in modules for x in linear_layers(module)}:
        owner: Any = next(each for each in kind.__mro__ if "forward" in vars(each))
        if not only_comfyuis or owner.forward.__module__ == comfy.ops.__name__:
            _wrap_forward(owner)


def _wrap_forward(linear_class: Any) -> None:
    if not layers.is_wrapped_linear(linear_class.forward):
        linear_class.forward = layers.linear_on_shares(linear_class.forward)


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
