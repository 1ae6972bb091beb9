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
from wan_sp.sp_backend.attention import ulysses_attention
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
        attended = self._attend(_project(attn, hidden_states, rotary_emb), rotary_emb.layout)
        return attn.to_out[1](attn.to_out[0](attended))

    @torch.compiler.disable
    def _attend(self, qkv: Tensor, layout: TokenLayout) -> Tensor:
        """(B, s, H, 3, D) -> (B, s, H x D)"""
        owned = layout.tokens[layout.group.rank]
        attend = partial(dispatch_attention_fn, backend=self._attention_backend)
        attended = ulysses_attention(qkv[:, :owned], layout.tokens, layout.group, attend).flatten(2)
        return attended if owned else F.pad(attended, (0, 0, 0, qkv.shape[1]))


def _project(attn: WanAttention, hidden_states: Tensor, positions: Positions) -> Tensor:
    """(B, s, H x D) -> (B, s, H, 3, D). The norms span all heads, so they precede the exchange."""
    if attn.fused_projections:
        query, key, value = attn.to_qkv(hidden_states).chunk(3, dim=-1)
    else:
        query, key, value = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
    by_head = (attn.heads, -1)
    query = _rotate(attn.norm_q(query).unflatten(2, by_head), positions).type_as(value)
    key = _rotate(attn.norm_k(key).unflatten(2, by_head), positions).type_as(value)
    return torch.stack([query, key, value.unflatten(2, by_head)], dim=3)


def _rotate(x: Tensor, positions: Positions) -> Tensor:
    """Turn each pair of features by its angle. The tables hold each angle twice."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    quarter_turned = torch.stack([-odd, even], dim=-1).flatten(-2)
    return torch.addcmul(x * positions.cos, quarter_turned, positions.sin)
