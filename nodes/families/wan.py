"""Wan 2.1 and 2.2, with all their variants."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.families.family import (
    AttentionNames,
    CurrentForward,
    Family,
    Function,
    Rebinding,
    spread_over_tokens,
)
from wan_sp.sp_backend.sharded.tensor import is_split

Shapes = Mapping[str, tuple[int, ...]]

ALWAYS_USED = ("blocks.", "vace_", "patch_embedding.", "text_embedding.", "time_", "head.")
"""The starts of the keys of the weights that every forward uses."""
WITH_A_LEADING_ONE = (".modulation", ".emb_pos")
"""The ends of the keys of the weights whose first dimension is 1, which GGUF drops."""


def _blocks(model: Any) -> list[nn.Module]:
    """Return the blocks in the order in which they run: each of VACE's follows one of the others."""
    blocks, controls = [], getattr(model, "vace_layers_mapping", {})
    for index, block in enumerate(model.blocks):
        blocks += [block, model.vace_blocks[controls[index]]] if index in controls else [block]
    return blocks


def _repeat_on_shares(current: CurrentForward, stock: Function) -> Function:
    """Wrap `repeat_e`, which would spread each frame's modulation over all the tokens, on every rank."""

    @functools.wraps(stock)
    def repeat_e(e: Tensor, x: Any) -> Tensor:
        if torch.compiler.is_compiling() or not is_split(x) or x.axis != 1:
            return stock(e, x)
        frames, sharding = e.shape[1], x.sharding
        if is_split(e) or frames in (1, len(sharding)):
            return stock(e, x)
        frame_of_token = stock(torch.arange(frames, device=e.device)[None], x)[0]
        if len(frame_of_token) != len(sharding):
            return stock(e, x)
        is_regular = sharding.owners[: len(sharding) // frames] * frames == sharding.owners
        if not is_regular and (context := current()):
            context.on_regroup()  # On a plain share, the stock function would give another result.
        return spread_over_tokens(e, sharding.cut(frame_of_token, 0), sharding)

    return repeat_e


WAN = Family(
    "Wan",
    "comfy.ldm.wan",
    mark="head.modulation",
    blocks=_blocks,
    after_exchange=["cross_attn"],
    independent="videos",
    self_attention=AttentionNames("self_attn", "num_heads", ["q", "k", "v"]),
    text_input=("text_embedding.0", "the UMT5-XXL text encoder, with the type 'wan'"),
    rebindings=[Rebinding("comfy.ldm.wan.model.repeat_e", _repeat_on_shares)],
    split_widths=lambda model: 15 if hasattr(model, "vace_blocks") else 12,
)


def is_vae(shapes: Shapes) -> bool:
    """Whether a file is a Wan VAE with ComfyUI's names and RGB at both ends, which 2.2 takes in patches."""
    channels = shapes.get("encoder.conv1.weight", ())[1:2] + shapes.get("decoder.head.2.weight", ())[:1]
    return "decoder.middle.0.residual.0.gamma" in shapes and channels in ((3, 3), (12, 12))


def latent_channels(shapes: Shapes) -> int | None:
    """Return how many channels the latents of a Wan model or VAE have."""
    # The model's last layer gives a patch of 2 by 2 places for each token.
    name, places = ("conv2.weight", 1) if is_vae(shapes) else ("head.head.weight", 4)
    return next((x[0] // places for key, x in shapes.items() if f".{key}".endswith(f".{name}")), None)
