"""The supported transformer classes, and where each keeps its blocks."""

from typing import Any

from diffusers import (
    ModelMixin,
    WanAnimateTransformer3DModel,
    WanTransformer3DModel,
    WanVACETransformer3DModel,
)
from torch import nn

TRANSFORMERS: dict[str, type[ModelMixin]] = {
    model_cls.__name__: model_cls
    for model_cls in (WanTransformer3DModel, WanVACETransformer3DModel, WanAnimateTransformer3DModel)
}
TASKS = {
    WanTransformer3DModel: "text-, image- or video-to-video",
    WanVACETransformer3DModel: "VACE",
    WanAnimateTransformer3DModel: "Animate",
}
STACKS = ("vace_blocks", "blocks")
"""The lists of blocks, in the order in which they run."""


def model_class_of(model: object) -> type[ModelMixin] | None:
    """Return the diffusers class of a transformer or of its proxy, or None for anything else."""
    return next((model_cls for model_cls in TRANSFORMERS.values() if isinstance(model, model_cls)), None)


def named_blocks(model: nn.Module) -> dict[str, Any]:
    stacks = ((name, getattr(model, name, ())) for name in STACKS)
    return {f"{name}.{index}": block for name, stack in stacks for index, block in enumerate(stack)}


def blocks_of(model: nn.Module) -> list[Any]:
    return list(named_blocks(model).values())


def is_in_block(parameter: str) -> bool:
    return parameter.partition(".")[0] in STACKS
