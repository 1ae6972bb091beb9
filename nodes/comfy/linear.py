"""ComfyUI's linear layers, and the functions that go round their forward in some formats."""

from collections.abc import Callable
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


def has_format(model: nn.Module, name: str) -> bool:
    """Whether any of a model's linear layers is quantized in a format with this in its name."""
    return any(name in (getattr(x, "quant_format", None) or "") for x in linear_layers(model))
