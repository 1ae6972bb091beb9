"""What ComfyUI can ask of one forward, and diffusers' arguments cannot say.

Shapes:  B batch    s this rank's tokens    L tokens of the context    H heads    D head size
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from diffusers.models.transformers.transformer_wan import WanAttention, WanRotaryPosEmbed
from torch import Tensor


class Axis(NamedTuple):
    """The patch at `index` has the rotary position `shift + scale x index`."""

    scale: float
    shift: float


class ContextParts(NamedTuple):
    """Which tokens of the context each branch of a 2.1 image-to-video model attends to.

    Stock takes the last 512 for the text, however long the prompt is.
    """

    image: slice
    text: slice


class Variation(NamedTuple):
    context: ContextParts | None = None
    positions: tuple[Axis, ...] | None = None
    """Along frames, rows and columns."""
    skipped_blocks: frozenset[int] = frozenset()

    @contextmanager
    def applied(self, model: WanTransformer3DModel) -> Iterator[None]:
        with ExitStack() as changes:
            if self.positions:
                for name, table in _rotary_tables(model.rope, self.positions).items():
                    changes.enter_context(_shadowed(model.rope._buffers, name, table))
            for index, block in enumerate(model.blocks):
                if index in self.skipped_blocks:  # Its hooks still run, so weights stream as ever.
                    changes.enter_context(_shadowed(vars(block), "forward", lambda x, *_: x))
                elif self.context:
                    processor = _CrossAttention(self.context)
                    changes.enter_context(_shadowed(vars(block.attn2), "processor", processor))
            yield


@contextmanager
def _shadowed(table: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before = {name: table[name]} if name in table else {}
    table[name] = value
    try:
        yield
    finally:
        del table[name]
        table.update(before)


def _rotary_tables(rope: WanRotaryPosEmbed, axes: tuple[Axis, ...]) -> dict[str, Tensor]:
    indexes = torch.arange(rope.max_seq_len, dtype=torch.float64)
    by_axis = (
        get_1d_rotary_pos_embed(size, shift + scale * indexes, use_real=True, freqs_dtype=torch.float64)
        for size, (scale, shift) in zip((rope.t_dim, rope.h_dim, rope.w_dim), axes, strict=True)
    )
    cos, sin = (torch.cat(parts, dim=1).to(rope.freqs_cos) for parts in zip(*by_axis, strict=True))
    return {"freqs_cos": cos, "freqs_sin": sin}


class _CrossAttention:
    def __init__(self, parts: ContextParts) -> None:
        self._parts = parts

    def __call__(self, attn: WanAttention, hidden_states: Tensor, context: Tensor, *_: None) -> Tensor:
        def attend(key: Tensor, value: Tensor) -> Tensor:
            """(B, L, H x D) -> (B, s, H x D)"""
            by_head = (x.unflatten(2, (attn.heads, -1)) for x in (query, key, value))
            return dispatch_attention_fn(*by_head).flatten(2).type_as(query)

        image, text = (context[:, part] for part in self._parts)
        query = attn.norm_q(attn.to_q(hidden_states))
        attended = attend(attn.norm_k(attn.to_k(text)), attn.to_v(text))
        attended += attend(attn.norm_added_k(attn.add_k_proj(image)), attn.add_v_proj(image))
        return attn.to_out[0](attended)
