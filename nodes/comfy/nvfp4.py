"""ComfyUI's nvfp4 layers, which quantize their input only on a GPU that can multiply in nvfp4."""

from collections.abc import Iterable

from torch import nn


def nvfp4_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if getattr(layer, "quant_format", None) == "nvfp4"]


def count_quantizing(layers: Iterable[nn.Module]) -> int:
    """Return how many of these nvfp4 layers quantize their input in this process."""
    return sum(not getattr(layer, "_full_precision_mm", False) for layer in layers)
