"""The families of ComfyUI's models. Each has one record, with all that is particular to it."""

import math
from collections.abc import Iterable, Sequence

from torch import nn

from wan_sp.nodes.families.animate2 import ANIMATE_2
from wan_sp.nodes.families.family import Family, linear_layers, listed_blocks
from wan_sp.nodes.families.h3 import H3
from wan_sp.nodes.families.hunyuan import HUNYUAN
from wan_sp.nodes.families.ltx import LTX2, LTXV
from wan_sp.nodes.families.wan import WAN

FAMILIES = (ANIMATE_2, WAN, LTXV, LTX2, H3, HUNYUAN)
OTHER = Family("another", "comfy", joined_text="txt", whole_widths=2)
"""Any other of ComfyUI's models. It runs only if its first forward shows that its blocks stay split."""


def family_of(model: nn.Module) -> Family:
    modules = (f"{kind.__module__}." for kind in type(model).__mro__)
    return next((x for module in modules for x in FAMILIES if module.startswith(f"{x.code}.")), OTHER)


def may_be_split(model: nn.Module) -> bool:
    """Whether the workers can build this model, and it has blocks."""
    is_comfyuis = type(model).__module__.startswith(f"{OTHER.code}.")
    return family_of(model) is not OTHER or (is_comfyuis and bool(listed_blocks(model)))


def family_in(keys: Iterable[str]) -> Family | None:
    """Return the family of a file with tensors of these names, under any prefix."""
    dotted = [f".{key}" for key in keys]
    return next((x for x in FAMILIES if any(key.endswith(f".{x.mark}") for key in dotted)), None)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return a model's blocks in the order in which they run."""
    return family_of(model).blocks(model)


def widths_of(model: nn.Module) -> tuple[int, int]:
    """Return a model's width, and that of its feed-forward, whose last layer has the widest input."""
    last = max(linear_layers(blocks_of(model)[0]), key=lambda layer: layer.in_features)
    return last.out_features, last.in_features


def token_counts(model: nn.Module, shape: Sequence[int]) -> tuple[int, int]:
    """Return the tokens in a frame and in a video, for latents of this shape."""
    patch = getattr(model, "patch_size", None) or 1
    sides = (1, patch, patch) if isinstance(patch, int) else (1, 1, 1, *patch)
    counts = [math.ceil(size / side) for size, side in zip(shape[:1:-1], sides[::-1], strict=False)]
    return math.prod(counts[:2]), math.prod(counts)
