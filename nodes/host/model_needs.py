"""Check, before any worker starts, that ComfyUI has the private names that a model needs.

What all models need is read from our source. What one family, format or feature needs is checked only where
that is used. If the result is right without a name, its loss is only logged.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from wan_sp.nodes import families
from wan_sp.nodes.comfy import linear as comfy_linear
from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import patcher as comfy_patcher
from wan_sp.nodes.comfy.attributes import (
    AS_STRINGS,
    DEEP_CLONE,
    OF_FP8_LAYERS,
    STATE_DICT_FOR_SAVING,
    is_scaled_fp8,
)
from wan_sp.nodes.comfy.names import missing, require, warn_of
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.self_attention import SelfAttention
from wan_sp.nodes.comfy.used_names import used_by
from wan_sp.nodes.families.family import linear_layers

_ONE_GPU = "use the stock loader without Use All GPUs"
_IN_WORKERS = "worker.start.load"
"""What workers import by name, so that no other code is seen to use it."""
_FOR_HOOKS = ("comfy.weights.merging.with_hooks",)
_FOR_PAGED_LORAS = ("comfy.weights.merging.merged_as_paged",)
_SELDOM_CALLED = {
    DEEP_CLONE: "a node that copies a model may fail",
    STATE_DICT_FOR_SAVING: "saving a model may fail",
}


def check_code(entry: str) -> None:
    """Check ComfyUI's modules and classes, for the function of `model.py` that is about to run."""
    names = {*_of_all_models(entry), *AS_STRINGS}
    require(missing(names), "any model", _ONE_GPU)
    for name, consequence in _SELDOM_CALLED.items():
        warn_of(missing([name]), consequence)
    warn_of(missing(comfy_patcher.COMPILE_KEYS), "a compile node may fail")
    warn_of(missing([comfy_memory.PREFETCHER]), "its prefetcher cannot be turned off in the workers")


def check_model(patcher: Patcher) -> None:
    """Check a patcher, and what its model's family and its file's formats need."""
    require(missing(_of_all_models("parallelize"), patcher=patcher), "any model", _ONE_GPU)
    model = patcher.model.diffusion_model
    _check_layers(model)
    for rebinding in families.family_of(model).rebindings:
        _check_rebound([rebinding.name, *rebinding.reads], rebinding.needed_for)
    if comfy_linear.layers_in_format(model, "int8"):
        _check_rebound([comfy_linear.FUSED_LINEAR])
    if comfy_linear.layers_in_format(model, "nvfp4"):
        _check_rebound([comfy_linear.NVFP4_QUANTIZE], "nvfp4 files")


def check_patches(has_hooks: bool, has_paged_loras: bool) -> None:
    """Check what the weight patches of a sampler's run need."""
    if has_hooks:
        require(missing(used_by(*_FOR_HOOKS)), "hook LoRAs", "use an ordinary LoRA loader")
    if has_paged_loras:
        gone = missing(used_by(*_FOR_PAGED_LORAS))
        require(gone, "LoRAs under dynamic VRAM", "start ComfyUI with --disable-dynamic-vram")


def _of_all_models(entry: str) -> frozenset[str]:
    rare = (*_FOR_HOOKS, *_FOR_PAGED_LORAS)
    return used_by(f"host.model.{entry}", _IN_WORKERS, without=rare).difference(_SELDOM_CALLED)


def _check_rebound(names: Sequence[str], needed_for: str = "") -> None:
    """Check a function that the workers wrap. Unless it is `needed_for` some models, it only saves time."""
    gone = missing(names)
    if needed_for:
        require(gone, needed_for, _ONE_GPU)
    warn_of(gone, "the workers may take more time and memory")


def _check_layers(model: nn.Module) -> None:
    family, kind = families.family_of(model), type(model).__name__
    purpose = f"{family.name} models" if family is not families.OTHER else "this model"

    def lacking(layer: nn.Module, names: Any) -> list[str]:
        return [f"{type(layer).__name__}.{name}" for name in names if not hasattr(layer, name)]

    try:
        blocks = family.blocks(model)
    except AttributeError as error:
        require([f"{kind}.{error.name}"], purpose, _ONE_GPU)
        raise
    require([] if blocks else [f"list of blocks in {kind}"], purpose, _ONE_GPU)
    if (names := family.self_attention) and not SelfAttention.of(blocks[0], names):
        name = names.module or names.layers[0]
        warn_of([f"{type(blocks[0]).__name__}.{name}"], "a narrow slot may slow this model more")
    for layer in linear_layers(model):
        if is_scaled_fp8(layer):
            require(lacking(layer, OF_FP8_LAYERS), "scaled fp8 files", _ONE_GPU)
    warn_of(lacking(model, family.before_sampling), "the workers may take more memory")
    if len(gone := lacking(blocks[0], family.after_exchange)) == len(family.after_exchange):
        warn_of(gone, "weights that are sharded or offloaded may arrive more slowly")
