"""Make the *twin* of one of our patchers: a stock one with the same model and patches."""

import types
from typing import TYPE_CHECKING

from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import patcher as comfy_patcher
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.host.settings import home_device

if TYPE_CHECKING:
    from wan_sp.nodes.host.model import ParallelPatcher


def twin_of(patcher: "ParallelPatcher") -> Patcher:
    patcher.eject_model()
    kind = type(patcher)
    patcher.__class__ = _stock_class(kind, type(patcher.stock))
    try:
        twin = patcher.clone()
    finally:
        patcher.__class__ = kind
    twin.size, twin.parent, twin.current_hooks = patcher.stock.model_size(), patcher.stock, None
    if not is_moved(patcher):
        twin.load_device = patcher.stock.load_device
    for name, x in (vars(patcher.stock) | vars(patcher)).items():
        if isinstance(x, types.MethodType) and isinstance(x.__self__, comfy_patcher.ModelPatcher):
            setattr(twin, name, types.MethodType(x.__func__, twin))
    return twin


def is_moved(patcher: "ParallelPatcher") -> bool:
    return patcher.load_device != home_device(patcher.pool.devices, comfy_memory.model_device())


def _stock_class(kind: type, stock: type) -> type:
    """Return the loader's class `stock`, with the methods that a node's class `kind` adds to ours.

    Those call `super()`, so a class between them and ours has ComfyUI's methods again.
    """
    base = comfy_patcher.ModelPatcher
    ours = kind.__mro__[kind.__mro__.index(base) - 1]
    if kind is ours:
        return stock
    between = type(
        "AsStock", (ours,), {name: x for name, x in vars(base).items() if name in vars(ours) and callable(x)}
    )
    return type(kind.__name__, (kind, *([] if stock is base else [stock]), between), {})
