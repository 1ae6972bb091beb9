"""Wan's self-attention: on one rank, and on several by Ulysses sequence parallelism.

Shapes:  B batch    s this rank's tokens    H heads    D head size
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers import transformer_wan_animate
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from torch import Tensor, nn

from wan_sp.models.layers.deltas import adapted, is_unmodified
from wan_sp.models.layers.fused import rms_norm, rotate
from wan_sp.models.layers.linear import Input, prepared, project, takes_pieces
from wan_sp.models.patching import (
    attention_backend_of,
    default_processor_class,
    unpatched,
    uses_context_parallel,
)
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.sp_backend.attention.masks import AttentionKernel, masked_attention
from wan_sp.sp_backend.attention.ulysses import Ulysses, join
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.partition import Tile

_STOCK_CALLS = unpatched("__call__", WanAttnProcessor, transformer_wan_animate.WanAttnProcessor)
_ALL = slice(None)


class Positions(NamedTuple):
    """This rank's RoPE table, and the token layout of the forward.

    The stock blocks hand it down as `rotary_emb`. So a block that gradient checkpointing runs again
    sees the layout of its own forward, whatever has run since.
    """

    cos: Tensor
    sin: Tensor
    layout: TokenLayout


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
        qkv = _Projections(attn, x, cos, sin)
        value, key, query = qkv.value(), qkv.key(), qkv.queries()(_ALL)
        del qkv
        attended = dispatch_attention_fn(query, key, value, backend=attention_backend_of(self)).type_as(query)
        del value, key, query
        return attn.to_out[1](project(attn.to_out[0], attended.flatten(2)))

    def _over_ranks(self, attn: WanAttention, x: Tensor, positions: Positions) -> Tensor:
        ulysses = _UlyssesCall(attn, positions.layout)
        qkv = _Projections(attn, x, positions.cos, positions.sin)
        # Values are ready soonest, so they leave first. The norms span all heads, so precede the exchange.
        ulysses.send_kv("value", qkv.value())
        ulysses.send_kv("key", qkv.key())
        if torch.compiler.is_compiling() or not takes_pieces(attn.to_q):
            ulysses.send_queries(qkv.queries()(_ALL))
        else:
            ulysses.project_queries(qkv.queries())
        del qkv
        return attn.to_out[1](ulysses.attend(attention_backend_of(self), attn.to_out[0]))


class _Projections:
    """Projects values, keys and queries to (B, s, H, D), quantizing the input once for all three."""

    def __init__(self, attn: WanAttention, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        self._attn, self._input, self._cos, self._sin = attn, Input(x), cos, sin
        self._fused = attn.to_qkv(x).chunk(3, dim=-1) if attn.fused_projections else None

    def value(self) -> Tensor:
        value = self._projection(2, self._attn.to_v)(_ALL)
        self._dtype = value.dtype
        return value.unflatten(2, (self._attn.heads, -1))

    def key(self) -> Tensor:
        return self._rotated(self._attn.norm_k, self._projection(1, self._attn.to_k), _ALL)

    def queries(self) -> Callable[[slice], Tensor]:
        """Return a function that projects the queries of a slice of the tokens."""
        return partial(self._rotated, self._attn.norm_q, self._projection(0, self._attn.to_q))

    def _projection(self, index: int, layer: nn.Module) -> Callable[[slice], Tensor]:
        if (fused := self._fused) is not None:
            return lambda tokens: fused[index][:, tokens]
        projection = prepared(layer, self._input.x)
        return lambda tokens: projection(self._input.piece(tokens))

    def _rotated(self, norm: nn.Module, projection: Callable[[slice], Tensor], tokens: slice) -> Tensor:
        x = rms_normed(norm, projection(tokens)).unflatten(2, (self._attn.heads, -1))
        return rotate(x, self._cos, self._sin, tokens).to(self._dtype)


class _UlyssesCall:
    """One Ulysses attention, which is never compiled.

    It drops the padding tokens of a rank that owns none.
    """

    @torch.compiler.disable
    def __init__(self, attn: WanAttention, layout: TokenLayout) -> None:
        row_multiple = layout.grid[0] if layout.frame_metadata.cache else 1
        self._ulysses = Ulysses(attn.heads, layout.tokens, layout.group, layout.fp8_exchange, row_multiple)
        self._attn, self._layout = attn, layout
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
            self.send_queries(query(_ALL))
        else:
            self._ulysses.send_queries(map(query, self._ulysses.pieces))

    @torch.compiler.disable
    def attend(self, backend: object, to_out: nn.Module) -> Tensor:
        """Attend, and apply the output projection. Returns (B, s, H x D)."""
        kernel = partial(dispatch_attention_fn, backend=backend)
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


def rms_normed(norm: Any, x: Tensor) -> Tensor:
    """Compute `norm(x)` in one kernel, also under autocast, with no LoRA hook to break a compiled graph."""
    if is_unmodified(norm, nn.RMSNorm):
        return rms_norm(x, adapted(norm, "weight"), norm.eps)
    return norm(x)
