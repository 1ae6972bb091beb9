"""Compute in ComfyUI's process, where the model is never loaded, the weights that the workers have."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.nodes.common.weights.loading import held_dtype, paged_layers
from wan_sp.nodes.common.weights.merged_weight import MergedWeight, source_refs
from wan_sp.nodes.common.weights.patches import WeightPatches, patches_of
from wan_sp.weights.parts import ParamRef

if TYPE_CHECKING:
    from wan_sp.nodes.host.model import ParallelPatcher


def loaded_weight(patcher: "ParallelPatcher", ref: ParamRef) -> Tensor:
    """Return a new copy of one weight, as the workers have it, on the patcher's load device."""
    x = ref.parts.copy_to(patcher.load_device)
    if type(ref.source) is nn.Parameter:  # Under dynamic VRAM it has the file's dtype.
        x = x.to(held_dtype(ref, paged_layers(patcher)))
    return patches_of(patcher).merge(patcher.stock, ref, x)


def loaded_dtype(patcher: Patcher, patches: WeightPatches, ref: ParamRef) -> torch.dtype:
    """Return the dtype of `loaded_weight`, given the patcher's patches."""
    if type(ref.source) is nn.Parameter:
        return held_dtype(ref, paged_layers(patcher))
    is_quantized = comfy_layers.is_quantized(ref.source)
    return (is_quantized and patches.quantized_dtype) or ref.source.dtype


def for_saving(patcher: "ParallelPatcher", tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the state dict that the patcher saves, with the values of its lazy weights in it."""
    saved = {key: x.cpu() if type(x) is MergedWeight else x for key, x in tensors.items()}
    for ref in source_refs(patcher.model.named_modules()):
        if isinstance(saved.get(key := ref.key.removeprefix(prefix)), LazyWeight):
            saved[key] = loaded_weight(patcher, ref).cpu()
    return saved
