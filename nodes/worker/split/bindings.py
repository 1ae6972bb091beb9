"""Rebind, in a worker, the names in ComfyUI through which split tokens would reach a kernel."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import comfy.ops
from torch import nn

from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.comfy.rebinding import replace_functions
from wan_sp.nodes.families import linear_layers
from wan_sp.nodes.worker.split import (
    attention_bindings,
    kitchen_rules,  # noqa: F401 - the first registers its operators
    layers,
)
from wan_sp.nodes.worker.split.rebindings import REBINDINGS

Function = Callable[..., Any]


@functools.cache
def install() -> None:
    """Rebind the names for good. Nodes' functions import them from ComfyUI too, so they get ours."""
    attention_bindings.install()
    wrappers = {}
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

    replace_functions(wrappers)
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
