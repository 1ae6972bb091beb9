"""Wan's self-attention by the input exchange, which sends fewer bytes than Ulysses and computes more.

Shapes:  B batch    s this rank's tokens    C width
"""

from collections.abc import Iterator

import torch
from diffusers.models.transformers.transformer_wan import WanAttention
from torch import Tensor

from wan_sp.models.layers.linear import Input, has_fp8_weight, prepared, project, reads_only_fp8, takes_pieces
from wan_sp.models.transformer.frame_metadata import FrameMetadata
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.models.transformer.partial_attention import attend_in_pieces
from wan_sp.models.transformer.projections import rotated
from wan_sp.models.transformer.rope import Positions
from wan_sp.models.transformer.sparse_attention import is_sparse
from wan_sp.ops.attention import gives_lse, is_8_bit
from wan_sp.sp_backend.attention.choice import AttentionSize, Exchange, choose_exchange
from wan_sp.sp_backend.attention.input_exchange import InputExchange
from wan_sp.sp_backend.attention.ulysses import PIECES
from wan_sp.sp_backend.attention.vote import Kernels


def exchange_for(attn: WanAttention, x: Tensor, layout: TokenLayout, backend: str) -> Exchange:
    """Choose the exchange.

    Gradients, masks, caches, fused projections and sparse kernels need Ulysses.
    """

    def own_kernels(layer: WanAttention) -> Kernels:
        return Kernels(is_8_bit(backend), gives_lse(backend), _rounds_to_fp8(layer))

    def agree() -> Kernels:
        agreed = layout.vote.result(attn, layout.group, own_kernels)
        # A script's hook may have changed the layers since the vote, perhaps on one rank only.
        still_rounds = agreed.rounds_input and layout.group.all(_rounds_to_fp8(attn))[0]
        return agreed._replace(rounds_input=still_rounds)

    size = AttentionSize(
        len(x), layout.tokens, attn.heads, x.shape[2], x.itemsize, in_fp8=layout.fp8_exchange
    )
    is_plain = layout.frame_metadata == FrameMetadata() and not is_sparse(backend)
    needs_ulysses = not is_plain or torch.is_grad_enabled() or attn.fused_projections
    return choose_exchange(size, layout.group, None if needs_ulysses else agree)


def _rounds_to_fp8(attn: WanAttention) -> bool:
    """Whether the key and value layers would give the same results for an input that was rounded to fp8."""
    layers = attn.to_k, attn.to_v
    return all(map(has_fp8_weight, layers)) and reads_only_fp8(*layers)


@torch.compiler.disable
def attend_by_input_exchange(
    attn: WanAttention, x: Tensor, positions: Positions, in_fp8: bool, backend: str
) -> Tensor:
    """Attend to this rank's keys while the others' inputs arrive, and then to theirs. Returns (B, s, C)."""
    layout, own = positions.layout, Input(x)
    sent = own.quantized(attn.to_k).view(x.shape) if in_fp8 else x
    exchange = InputExchange(sent, layout.tokens, layout.group, PIECES)
    arriving = exchange.pieces if takes_pieces(attn.to_k) and takes_pieces(attn.to_v) else exchange.shares
    to_k, to_v = prepared(attn.to_k, x), prepared(attn.to_v, x)

    def key_and_value(shared: Input, cos: Tensor, sin: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        value = to_v(shared).unflatten(2, (attn.heads, -1))
        return rotated(attn, attn.norm_k, to_k(shared), cos, sin, tokens).to(value.dtype), value

    def keys_and_values(first: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
        yield first.pop()
        for tokens, piece in arriving():
            theirs = Input.of_quantized(piece, attn.to_k, x.dtype) if in_fp8 else Input(piece.contiguous())
            yield key_and_value(theirs, *positions.of_all_ranks.table, tokens)

    local = [key_and_value(own, positions.cos, positions.sin, slice(None))]
    query = rotated(attn, attn.norm_q, prepared(attn.to_q, x)(own), positions.cos, positions.sin)
    attended = attend_in_pieces(query.to(local[0][1].dtype), keys_and_values(local), backend)
    return project(attn.to_out[0], attended.flatten(2))
