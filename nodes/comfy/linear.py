"""ComfyUI's linear layers, and the functions that go round their forward in some formats."""

from collections.abc import Callable, Iterable
from typing import Any

import comfy.ops
from torch import nn

from wan_sp.nodes.families.family import linear_layers

FUSED_LINEAR = "comfy.ops.linear_input_act"
"""It applies an activation and then a layer, in one kernel if the weight is int8."""
NVFP4_QUANTIZE = "comfy.quant_ops.TensorCoreNVFP4Layout.quantize"


def base_class() -> type[nn.Module]:
    """Return the class from which ComfyUI derives its unquantized linear layers."""
    return comfy.ops.disable_weight_init.Linear


def is_stock_forward(forward: Callable[..., Any]) -> bool:
    return forward.__module__ == comfy.ops.__name__


def layers_in_format(model: nn.Module, name: str) -> list[nn.Module]:
    """Return a model's linear layers that are quantized in a format with this in its name."""
    return [x for x in linear_layers(model) if name in (getattr(x, "quant_format", None) or "")]


def count_quantizing(layers: Iterable[nn.Module]) -> int:
    """Return how many of these nvfp4 layers quantize their input, as they do if this GPU multiplies it."""
    return sum(not getattr(layer, "_full_precision_mm", False) for layer in layers)
