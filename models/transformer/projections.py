"""Project, norm and rotate self-attention's values, keys and queries.

Shapes:  B batch    s tokens    H heads    D head size
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from diffusers.models.transformers.transformer_wan import WanAttention
from torch import Tensor, nn

from wan_sp.models.layers.deltas import adapted, is_unmodified
from wan_sp.models.layers.linear import Input, prepared
from wan_sp.ops.fused import rms_norm, rotate

ALL = slice(None)


class Projections:
    """Projects values, keys and queries to (B, s, H, D), quantizing the input once for all three."""

    def __init__(self, attn: WanAttention, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        self._attn, self._input, self._cos, self._sin = attn, Input(x), cos, sin
        self._fused = attn.to_qkv(x).chunk(3, dim=-1) if attn.fused_projections else None

    def value(self) -> Tensor:
        value = self._projection(2, self._attn.to_v)(ALL)
        self._dtype = value.dtype
        return value.unflatten(2, (self._attn.heads, -1))

    def key(self) -> Tensor:
        return self._rotated(self._attn.norm_k, self._projection(1, self._attn.to_k), ALL)

    def queries(self) -> Callable[[slice], Tensor]:
        """Return a function that projects the queries of a slice of the tokens."""
        return partial(self._rotated, self._attn.norm_q, self._projection(0, self._attn.to_q))

    def _projection(self, index: int, layer: nn.Module) -> Callable[[slice], Tensor]:
        if (fused := self._fused) is not None:
            return lambda tokens: fused[index][:, tokens]
        projection = prepared(layer, self._input.x)
        return lambda tokens: projection(self._input.piece(tokens))

    def _rotated(self, norm: nn.Module, projection: Callable[[slice], Tensor], tokens: slice) -> Tensor:
        return rotated(self._attn, norm, projection(tokens), self._cos, self._sin, tokens).to(self._dtype)


def rotated(
    attn: WanAttention, norm: nn.Module, x: Tensor, cos: Tensor, sin: Tensor, tokens: slice = ALL
) -> Tensor:
    """Norm and rotate projected keys or queries, which are these `tokens` of the tables."""
    return rotate(rms_normed(norm, x).unflatten(2, (attn.heads, -1)), cos, sin, tokens)


def rms_normed(norm: Any, x: Tensor) -> Tensor:
    """Compute `norm(x)` in one kernel, also under autocast, with no LoRA hook to break a compiled graph."""
    if is_unmodified(norm, nn.RMSNorm):
        return rms_norm(x, adapted(norm, "weight"), norm.eps)
    return norm(x)
