"""How ComfyUI's layers hold, cast and multiply their weights."""

from collections.abc import Sequence
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import PREFIX, is_scaled_fp8
from wan_sp.ops.fused import FP8

MAX_PRELOADED_BYTES = 16 * 1024
"""Dynamic VRAM loads a smaller layer once, and leaves it in the file's dtype."""


QuantizedTensor: Any = comfy.quant_ops.QuantizedTensor


def model_dtype(layer: nn.Module, leaf: str) -> torch.dtype | None:
    """Return the dtype that a layer was built to hold a tensor in, or None if the file decides."""
    return getattr(layer, f"{leaf}_comfy_model_dtype", None)


def is_loaded_by_itself(layer: nn.Module) -> bool:
    """Whether stock applies patches to a layer's own parameters. It skips those beside child layers'."""
    return all(next(child.parameters(), None) is None for child in layer.children())


def mark_as_merged(layer: nn.Module) -> None:
    """Tell ComfyUI that a layer's weights have their patches, so that saving does not apply them again."""
    vars(layer)["comfy_patched_weights"] = True


def set_casting(layer: nn.Module, is_cast: bool, is_forced: bool) -> None:
    """Have a layer cast its weights to its input's dtype. If forced, quantized ones are dequantized."""
    if can_cast(layer):
        always = type(layer).comfy_cast_weights  # type: ignore[attr-defined]
        vars(layer).update(comfy_cast_weights=always or is_cast, comfy_force_cast_weights=is_forced)


def set_wrappers(layer: nn.Module, leaf: str, wrappers: Sequence[Any]) -> None:
    """Set the functions that a layer applies to its weight or bias at each call."""
    if hasattr(layer, f"{leaf}_function"):
        vars(layer)[f"{leaf}_function"] = list(wrappers)


def move_wrappers(layer: nn.Module, device: torch.device) -> None:
    comfy.model_patcher.move_weight_functions(layer, device)


def convert_layer(layer: Any, *args: Any, **kwargs: Any) -> None:
    """Do a layer's part of `Module.to` by its class's method, which the quantized layers override."""
    type(layer)._apply(layer, *args, **kwargs)


def fp8_matmul_of(layer: Any, weight: Tensor) -> bool | None:
    """Whether a layer multiplies in fp8, or None if its weight or its file does not let it."""
    if is_scaled_fp8(layer):
        return None if layer._full_precision_mm_config else not layer._full_precision_mm
    kinds = {comfy.ops.manual_cast.Linear: False, comfy.ops.fp8_ops.Linear: True}
    return kinds.get(type(layer)) if weight.dtype == FP8 else None


def set_fp8_matmul(layer: Any, is_on: bool) -> None:
    if hasattr(layer, "quant_format"):
        layer._full_precision_mm = not is_on
    else:
        layer.__class__ = (comfy.ops.fp8_ops if is_on else comfy.ops.manual_cast).Linear


def find_paged_layers(model: nn.Module) -> frozenset[str]:
    """Name the layers that dynamic VRAM copies to the GPU on demand, by their size in the file's dtypes."""
    layers = model.named_modules(prefix=PREFIX)
    casting = ((name, x) for name, x in layers if can_cast(x) and is_loaded_by_itself(x))
    return frozenset(name for name, x in casting if management.module_size(x) > MAX_PRELOADED_BYTES)


def can_cast(layer: nn.Module) -> bool:
    """Whether it is one of ComfyUI's own layers, which can cast their weights at each call."""
    return hasattr(layer, "comfy_cast_weights")


def is_quantized(x: Tensor) -> bool:
    """Whether it is quantized in a format that ComfyUI's own layers know."""
    return isinstance(x, QuantizedTensor)


def is_from_gguf_pack(x: Tensor) -> bool:
    """Whether it is one of ComfyUI-GGUF's tensors, which hold a file's bytes."""
    return hasattr(x, "tensor_type")
