"""LTXV, and LTX-2, which also makes sound."""

import copy
import functools
from typing import Any

import torch

from wan_sp.nodes.families.family import (
    AttentionNames,
    CurrentForward,
    Family,
    Function,
    Rebinding,
    spread_over_tokens,
)

_TIMESTEP = "comfy.ldm.lightricks.av_model.CompressedTimestep"


def _expansion_on_shares(current: CurrentForward, stock: Function) -> Function:
    """Wrap the method of LTX-2's `CompressedTimestep` that spreads each frame's values over its tokens."""

    @functools.wraps(stock)
    def expand_for_computation(timestep: Any, *args: Any, **kwargs: Any) -> Any:
        context = None if torch.compiler.is_compiling() else current()
        if not (context and context.may_split) or (frame_size := timestep.patches_per_frame) == 1:
            return stock(timestep, *args, **kwargs)
        timestep.data = context.gather_few(timestep.data)  # It may be each frame's first token.
        by_frame = copy.copy(timestep)
        by_frame.patches_per_frame = 1
        sharding = context.sharding_of(timestep.num_frames * frame_size)
        frame_of_token = sharding.rows(timestep.data.device) // frame_size
        return tuple(
            spread_over_tokens(x, frame_of_token, sharding) for x in stock(by_frame, *args, **kwargs)
        )

    return expand_for_computation


LTXV = Family(
    "LTX",
    "comfy.ldm.lightricks.model",
    mark="patchify_proj.weight",
    after_exchange=["attn2"],
    independent="passes",  # It reads the first video's noise mask for all.
    self_attention=AttentionNames("attn1", "heads", ["to_q", "to_k", "to_v"]),
    text_input=("caption_projection.linear_1", "the T5-XXL text encoder, with the type 'ltxv'"),
    split_widths=lambda model: 18,  # With a timestep for each token.
    whole_widths=3,  # The rotary table.
)
LTX2 = LTXV._replace(
    code="comfy.ldm.lightricks.av_model",
    before_sampling=["video_embeddings_connector", "audio_embeddings_connector"],
    text_input=None,
    rebindings=[
        Rebinding(
            f"{_TIMESTEP}.expand_for_computation",
            _expansion_on_shares,
            needed_for="LTX-2 models",
            reads=[f"{_TIMESTEP}.{name}" for name in ("data", "num_frames", "patches_per_frame")],
        )
    ],
    split_widths=lambda model: 12,
    whole_widths=5,
)
