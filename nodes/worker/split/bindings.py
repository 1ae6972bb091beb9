"""Rebind, in a worker, the functions of ComfyUI's through which split tokens would reach a kernel.

They are rebound for good. Nodes' functions import them from ComfyUI too, so they get ours.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from wan_sp.nodes.comfy import linear as comfy_linear
from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.comfy.rebinding import wrap_named
from wan_sp.nodes.families.family import Family, linear_layers
from wan_sp.nodes.worker.split import attention_bindings, kitchen_rules, layers  # noqa: F401 - for its rules
from wan_sp.nodes.worker.split.context import current_context

_wrapped: set[str] = set()


@functools.cache
def install() -> None:
    """Rebind what any model may use: attention, and the linear layers."""
    attention_bindings.install()
    _wrap_once(comfy_linear.FUSED_LINEAR, layers.fused_linear_on_shares)
    _wrap_once(comfy_linear.NVFP4_QUANTIZE, layers.nvfp4_with_shared_scale)
    _wrap_forward(comfy_linear.base_class())


def install_family(family: Family) -> None:
    """Rebind what only one family's models use."""
    for each in family.rebindings:
        _wrap_once(each.name, functools.partial(each.wrap, current_context), *each.reads)


def wrap_linear_classes(modules: Iterable[nn.Module], only_comfyuis: bool) -> None:
    """Rebind `forward` in the classes of these modules' linear layers. Loaders make their own classes."""
    for kind in {type(x) for module in modules for x in linear_layers(module)}:
        owner: Any = next(each for each in kind.__mro__ if "forward" in vars(each))
        if not only_comfyuis or comfy_linear.is_stock_forward(owner.forward):
            _wrap_forward(owner)


def _wrap_once(name: str, wrap: Callable[..., Any], *reads: str) -> None:
    """Wrap a function, unless it is gone: ComfyUI's process has then refused any model that needs it."""
    if name not in _wrapped and not comfy_names.missing([name, *reads]):
        _wrapped.add(name)
        wrap_named(name, wrap)


def _wrap_forward(linear_class: Any) -> None:
    if not layers.is_wrapped_linear(linear_class.forward):
        linear_class.forward = layers.linear_on_shares(linear_class.forward)
