"""Check, before any worker starts, that ComfyUI has the private names that a model needs.

What all models need is read from our source. What one family, format or feature needs is checked only where
that is used. If the result is right without a name, its loss is only logged.
"""

from typing import Any

from torch import nn

from wan_sp.nodes import families
from wan_sp.nodes.comfy import compat as comfy_compat
from wan_sp.nodes.comfy.names import missing, require, warn_of
from wan_sp.nodes.comfy.used_names import used_by
from wan_sp.nodes.worker.split.rebindings import REBINDINGS

_ONE_GPU = "use the stock loader without Use All GPUs"
_IN_WORKERS = (
    "worker.runner.RankModel",
    "worker.split.bindings.install",
    "worker.split.bindings.wrap_linear_classes",
)
"""What workers import by name, so that no other code is seen to use it."""
_FOR_HOOKS = ("comfy.weights.with_hooks",)
_FOR_PAGED_LORAS = ("comfy.weights.merged_as_paged",)
_SELDOM_CALLED = {
    "comfy.model_patcher.ModelPatcher.deepclone_multigpu": "a node that copies a model may fail",
    "comfy.model_patcher.ModelPatcher.model_state_dict_for_saving": "saving a model may fail",
}

AS_STRINGS = (
    *(
        f"comfy.ops.manual_cast.Linear.{x}"
        for x in ("comfy_cast_weights", "weight_function", "bias_function")
    ),
    *(f"comfy.model_management.unet_{x}" for x in ("offload_device", "inital_load_device")),
    *(f"comfy.model_management.unet_{x}" for x in ("dtype", "manual_cast")),
)
"""The names that `weights` gives as strings, and would pass over in silence if they were gone."""
OF_FP8_LAYERS = ("_full_precision_mm", "_full_precision_mm_config")


def check_code(entry: str) -> None:
    """Check ComfyUI's modules and classes, for the function of `model.py` that is about to run."""
    names = {*_of_all_models(entry), *AS_STRINGS}
    require(missing(names), "any model", _ONE_GPU)
    for name, consequence in _SELDOM_CALLED.items():
        warn_of(missing([name]), consequence)
    warn_of(missing(comfy_compat.COMPILE_KEYS), "a compile node may fail")
    warn_of(missing([comfy_compat.PREFETCHER]), "its prefetcher cannot be turned off in the workers")


def check_model(patcher: Any) -> None:
    """Check a patcher, and what its model's family and its file's formats need."""
    require(missing(_of_all_models("parallelize"), patcher=patcher), "any model", _ONE_GPU)
    model = patcher.model.diffusion_model
    _check_layers(model)
    for rebinding in (x for x in REBINDINGS if x.is_used_by(model)):
        gone = missing([rebinding.name, *rebinding.reads])
        if rebinding.needed_for:
            require(gone, rebinding.needed_for, _ONE_GPU)
        warn_of(gone, "the workers may take more time and memory")


def check_patches(has_hooks: bool, has_paged_loras: bool) -> None:
    """Check what the weight patches of a sampler's run need."""
    if has_hooks:
        require(missing(used_by(*_FOR_HOOKS)), "hook LoRAs", "use an ordinary LoRA loader")
    if has_paged_loras:
        gone = missing(used_by(*_FOR_PAGED_LORAS))
        require(gone, "LoRAs under dynamic VRAM", "start ComfyUI with --disable-dynamic-vram")


def _of_all_models(entry: str) -> frozenset[str]:
    rare = (*_FOR_HOOKS, *_FOR_PAGED_LORAS)
    return used_by(f"host.model.{entry}", *_IN_WORKERS, without=rare).difference(_SELDOM_CALLED)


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
    require(lacking(model, filter(None, [family.heads])), purpose, _ONE_GPU)
    for layer in families.linear_layers(model):
        if getattr(layer, "quant_format", None) == "float8_e4m3fn":
            require(lacking(layer, OF_FP8_LAYERS), "scaled fp8 files", _ONE_GPU)
    warn_of(lacking(model, family.before_sampling), "the workers may take more memory")
    if len(gone := lacking(blocks[0], family.after_exchange)) == len(family.after_exchange):
        warn_of(gone, "weights that are sharded or offloaded may arrive more slowly")
