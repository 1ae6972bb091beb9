"""Wan's self-attention over ranks. Cross-attention is local, and keeps its stock processor.

Shapes:  B batch    s this rank's tokens    H heads    D head size
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from torch import Tensor

from wan_sp.pipelines.transformer.tokens import TokenLayout
from wan_sp.sp_backend.attention import Role, Ulysses
from wan_sp.sp_backend.errors import UnsupportedError


class Positions(NamedTuple):
    """This rank's rotary table, and who owns the other tokens.

    The stock blocks hand it down as `rotary_emb`. So a block that gradient checkpointing runs again
    sees the layout of its own forward, whatever has run since.
    """

    cos: Tensor
    sin: Tensor
    layout: TokenLayout


class UlyssesProcessor(WanAttnProcessor):
    def __call__(
        self,
        attn: WanAttention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Positions | tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if not isinstance(rotary_emb, Positions):  # Called outside a split forward, on all the tokens.
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)
        if encoder_hidden_states is not None or attention_mask is not None:
            raise UnsupportedError("Self-attention over ranks takes no mask or context; pass neither.")
        exchange = _Exchange(attn.heads, rotary_emb.layout)
        fused = attn.to_qkv(hidden_states).chunk(3, dim=-1) if attn.fused_projections else None
        by_head = (attn.heads, -1)

        # Values are ready soonest, so they leave first. The norms span all heads, so precede the exchange.
        value = fused[2] if fused else attn.to_v(hidden_states)
        exchange.give("value", value.unflatten(2, by_head))
        key = attn.norm_k(fused[1] if fused else attn.to_k(hidden_states))
        key = _rotate(key.unflatten(2, by_head), rotary_emb).type_as(value)
        exchange.give("key", key)
        query = attn.norm_q(fused[0] if fused else attn.to_q(hidden_states))
        query = _rotate(query.unflatten(2, by_head), rotary_emb).type_as(value)
        exchange.give("query", query)
        return attn.to_out[1](attn.to_out[0](exchange.attend(self._attention_backend)))


class _Exchange:
    """The part of a block that is never compiled. It leaves out the token that an idle rank carries."""

    @torch.compiler.disable
    def __init__(self, heads: int, layout: TokenLayout) -> None:
        self._ulysses = Ulysses(heads, layout.tokens, layout.group)
        self._owned = layout.tokens[layout.group.rank]
        self._carried = self._owned or layout.grid[0]

    @torch.compiler.disable
    def give(self, role: Role, x: Tensor) -> None:
        self._ulysses.give(role, x[:, : self._owned])

    @torch.compiler.disable
    def attend(self, backend: object) -> Tensor:
        """(B, s, H x D)"""
        attended = self._ulysses.attend(partial(dispatch_attention_fn, backend=backend)).flatten(2)
        return attended if self._owned else F.pad(attended, (0, 0, 0, self._carried))


def _rotate(x: Tensor, positions: Positions) -> Tensor:
    """Turn each pair of features by its angle. The tables hold each angle twice."""
    sin = positions.sin[..., 0::2]
    turned = x * positions.cos
    turned[..., 0::2].addcmul_(x[..., 1::2], sin, value=-1)
    turned[..., 1::2].addcmul_(x[..., 0::2], sin)
    return turned
