"""Merge patches into a weight by ComfyUI's own functions."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import comfy.float
import comfy.lora
import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import comfy.weight_adapter
import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.weights.layers import is_quantized
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.torch_internals import tree_map_only


def merged_shape(key: str, patches: Sequence[Any], weight: Tensor) -> torch.Size:
    """Return the shape that a weight has with these patches, which may pad it."""
    return torch.Size(comfy.lora.calculate_shape(patches, weight, key))


def merge(patcher: Patcher, key: str, patches: Sequence[Any], device: torch.device) -> None:
    """Replace a weight of the patcher's model with a patched copy, by the patcher's own method."""
    with patch_attr(patcher, "patches", {key: patches}), patch_attr(patcher, "backup", {key: None}):
        patcher.patch_weight_to_device(key, device)


class _Backup(NamedTuple):
    weight: Tensor
    inplace_update: bool = False


def back_up(patcher: Patcher, key: str, weight: Tensor) -> Callable[[], object]:
    """Put an unpatched weight where the model's patchers look for it. Return what takes it out again."""
    patcher.backup[key] = _Backup(weight)
    return partial(patcher.backup.pop, key, None)


def with_hooks(patcher: Patcher, key: str, patches: Sequence[Any], unpatched: Tensor) -> Tensor:
    """Return a weight of the patcher's model with hooks' patches, which stock applies last and in fp32."""
    weight, requantize, _ = comfy.model_patcher.get_key_weight(patcher.model, key)
    dense = weight.to(torch.float32, copy=True)
    dense = dense.dequantize() if is_quantized(dense) else dense
    dense = comfy.lora.calculate_weight(patches, dense, key, original_weights={key: [(unpatched, None)]})
    seed = comfy.utils.string_to_seed(key)
    if requantize:
        return requantize(dense, seed=seed, return_weight=True)
    return comfy.float.stochastic_rounding(dense, weight.dtype, seed=seed)


def map_adapters(patches: Sequence[Any], convert: Callable[[Tensor], Tensor]) -> list[Any]:
    """Return one weight's patches with their low-rank tensors converted. Whole weights are left."""

    def converted(patch: Any) -> Any:
        if isinstance(patch, comfy.weight_adapter.WeightAdapterBase):
            patch = copy.copy(patch)
            patch.weights = tree_map_only(Tensor, convert, patch.weights)
        return patch

    return [(strength, converted(patch), *rest) for strength, patch, *rest in patches]


def merged_as_paged(
    key: str, patches: Sequence[Any], layer: nn.Module, weight: Any, dtype: torch.dtype
) -> Tensor:
    """Return a patched copy of a paged layer's weight, rounded as by dynamic VRAM. `dtype` is the model's."""
    if type(layer) is comfy.ops.fp8_ops.Linear and weight.dtype == FP8:
        dtype = management.lora_compute_dtype(weight.device)
    elif weight.dtype == torch.float32 and not is_quantized(weight):  # As is the patch embedding's input.
        dtype = weight.dtype
    dense = weight.to(dtype).dequantize() if is_quantized(weight) else weight.to(dtype, copy=True)
    dense = comfy.model_patcher.LowVramPatch(key, {key: patches})(dense)
    seed = comfy.utils.string_to_seed(key.rpartition(".")[0])
    if is_quantized(weight):
        merged = weight.requantize_from_float(dense, scale="recalculate", stochastic_rounding=seed)
        return merged.to(weight.dtype)
    return comfy.float.stochastic_rounding(dense, weight.dtype, seed=seed)


def applied_hooks(patcher: Patcher) -> tuple[Hashable, ...]:
    """Return the identity and the strength of each hook that patches the weights now."""
    hooks = patcher.current_hooks.hooks if patcher.current_hooks else ()
    return tuple((x.hook_ref, x.strength) for x in hooks if patcher.hook_patches.get(x.hook_ref))


def compute_dtype(patcher: Patcher) -> torch.dtype | None:
    """Return the dtype that a node has told the model to compute in, if any."""
    return patcher.object_patches.get("manual_cast_dtype")
