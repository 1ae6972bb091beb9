"""Wan's self-attention: on one rank, and on several by Ulysses sequence parallelism or the input exchange.

Shapes:  B batch    s this rank's tokens    H heads    D head size
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers import transformer_wan_animate
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from torch import Tensor, nn

from wan_sp.models.attention_backends import backend_name, kernel_for
from wan_sp.models.layers.linear import Input, prepared, project, takes_pieces
from wan_sp.models.patching import (
    attention_backend_of,
    default_processor_class,
    unpatched,
    uses_context_parallel,
)
from wan_sp.models.transformer.frame_metadata import FrameMetadata
from wan_sp.models.transformer.input_attention import attend_by_input_exchange, exchange_for
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.models.transformer.projections import ALL, Projections
from wan_sp.models.transformer.rope import Positions
from wan_sp.models.transformer.sparse_attention import attend_in_true_order, is_sparse
from wan_sp.sp_backend.attention.masks import AttentionKernel, masked_attention
from wan_sp.sp_backend.attention.ulysses import Ulysses, join
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.partition import Tile

_STOCK_CALLS = unpatched("__call__", WanAttnProcessor, transformer_wan_animate.WanAttnProcessor)


class LeanProcessor(WanAttnProcessor):
    """The base of our attention processors. Calls that they cannot speed up go to the stock processor."""

    def needs_stock(self, attn: WanAttention) -> bool:
        """Whether diffusers' own context parallelism is on, or a script has patched the stock processor."""
        return uses_context_parallel(self) or default_processor_class(attn).__call__ not in _STOCK_CALLS

    def stock(self, attn: WanAttention, *args: Any) -> Tensor:
        return default_processor_class(attn).__call__(self, attn, *args)


class UlyssesProcessor(LeanProcessor):
    """Self-attention. Given `Positions`, it attends to the tokens of all ranks."""

    def __call__(
        self,
        attn: WanAttention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Positions | tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        is_plain = encoder_hidden_states is None and attention_mask is None
        if isinstance(rotary_emb, Positions):
            if not is_plain:
                raise UnsupportedError("Self-attention over ranks takes no mask or context; pass neither.")
            return self._over_ranks(attn, hidden_states, rotary_emb)
        if rotary_emb is None or not is_plain or self.needs_stock(attn):
            return self.stock(attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)
        return self._alone(attn, hidden_states, *rotary_emb)

    def _alone(self, attn: WanAttention, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = Projections(attn, x, cos, sin)
        value, key, query = qkv.value(), qkv.key(), qkv.queries()(ALL)
        del qkv
        attended = kernel_for(attention_backend_of(self))(query, key, value).type_as(query)
        del value, key, query
        return attn.to_out[1](project(attn.to_out[0], attended.flatten(2)))

    def _over_ranks(self, attn: WanAttention, x: Tensor, positions: Positions) -> Tensor:
        ulysses = _plan(attn, x, positions, attention_backend_of(self))
        if not isinstance(ulysses, _UlyssesCall):
            return attn.to_out[1](ulysses())
        qkv = Projections(attn, x, positions.cos, positions.sin)
        # Values are ready soonest, so they leave first. The norms span all heads, so precede the exchange.
        ulysses.send_kv("value", qkv.value())
        ulysses.send_kv("key", qkv.key())
        if torch.compiler.is_compiling() or not takes_pieces(attn.to_q):
            ulysses.send_queries(qkv.queries()(ALL))
        else:
            ulysses.project_queries(qkv.queries())
        del qkv
        return attn.to_out[1](ulysses.attend(attention_backend_of(self), attn.to_out[0]))


@torch.compiler.disable
def _plan(
    attn: WanAttention, x: Tensor, positions: Positions, backend: object
) -> "_UlyssesCall | Callable[[], Tensor]":
    """Return a Ulysses call to feed, or a function that does all of attention by the input exchange."""
    name = backend_name(backend)
    if (exchange := exchange_for(attn, x, positions.layout, name)) == "ulysses":
        return _UlyssesCall(attn, positions.layout, is_sparse(name))
    return partial(attend_by_input_exchange, attn, x, positions, exchange == "8-bit input", name)


class _UlyssesCall:
    """One Ulysses attention, which is never compiled.

    It drops the padding tokens of a rank that owns none.
    """

    def __init__(self, attn: WanAttention, layout: TokenLayout, is_sparse: bool) -> None:
        if is_sparse and layout.frame_metadata != FrameMetadata():
            raise UnsupportedError("Sparse attention cannot stream or mask frames; choose a dense backend.")
        row_multiple = (
            sum(layout.tokens) if is_sparse else layout.grid[0] if layout.frame_metadata.cache else 1
        )
        self._ulysses = Ulysses(attn.heads, layout.tokens, layout.group, layout.fp8_exchange, row_multiple)
        self._attn, self._layout, self._is_sparse = attn, layout, is_sparse
        self._owned = layout.tokens[layout.group.rank]
        self._padded_tokens = self._owned or layout.grid[0]

    @torch.compiler.disable
    def send_kv(self, role: Literal["value", "key"], x: Tensor) -> None:
        self._ulysses.send_kv(role, x[:, : self._owned])

    @torch.compiler.disable
    def send_queries(self, query: Tensor) -> None:
        self._ulysses.send_queries(query[:, piece] for piece in self._ulysses.pieces)

    def project_queries(self, query: Callable[[slice], Tensor]) -> None:
        if self._has_empty_piece:
            self.send_queries(query(ALL))
        else:
            self._ulysses.send_queries(map(query, self._ulysses.pieces))

    @torch.compiler.disable
    def attend(self, backend: object, to_out: nn.Module) -> Tensor:
        """Attend, and apply the output projection. Returns (B, s, H x D)."""
        # Masks and caches make calls of many sizes, and cuDNN plans each size anew.
        is_plain = not (self._layout.frame_metadata.mask or self._layout.frame_metadata.cache)
        kernel = kernel_for(backend) if is_plain else partial(dispatch_attention_fn, backend=backend)
        pieces = (x.flatten(2) for x in self._ulysses.attend(partial(self._attend_in_tile, kernel)))
        if takes_pieces(to_out) and not self._has_empty_piece:
            first = next(pieces)
            projection = prepared(to_out, first)
            return join([projection(Input(piece.contiguous())) for piece in chain([first], pieces)])
        attended = join(list(pieces))
        return project(to_out, attended if self._owned else F.pad(attended, (0, 0, 0, self._padded_tokens)))

    def _attend_in_tile(
        self, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, tile: Tile
    ) -> Tensor:
        layout, frame_metadata = self._layout, self._layout.frame_metadata
        if self._is_sparse:
            return attend_in_true_order(kernel, layout.token_order, query, key, value)
        if frame_metadata.mask:
            return masked_attention(
                kernel, query, key, value, frame_metadata.mask, layout.token_order, tile.rows
            )
        if frame_metadata.cache:
            key, value = frame_metadata.cache.write(
                self._attn, tile.heads, key, value, layout.token_order, frame_metadata.times
            )
        return kernel(query, key, value)

    @property
    def _has_empty_piece(self) -> bool:
        """Whether some piece has no tokens. Not every layer takes an empty input."""
        return self._owned < len(self._ulysses.pieces)
