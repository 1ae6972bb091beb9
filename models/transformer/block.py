"""The lean Wan block: the stock block's result, from the stock layers, with far less memory traffic.

Stock casts to fp32 and back around every norm and gate, a pass over memory each time. This is the one
forward that we write ourselves. Both attentions are called as stock calls them, so step caches work. A
norm or feed-forward layer that anyone has hooked or replaced is called as stock calls it too.

Shapes:  B batch    s this rank's tokens    C width
"""

from functools import partial
from typing import Any

from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers import transformer_wan, transformer_wan_animate
from diffusers.models.transformers.transformer_wan_vace import WanVACETransformerBlock
from torch import Tensor, nn

from wan_sp.models.layers.deltas import adapted, is_unmodified
from wan_sp.models.layers.linear import project
from wan_sp.models.patching import innermost_forward, replace_innermost_forward, unpatched
from wan_sp.ops.fused import gated_sum, layer_norm, modulated_norm

_STOCK_FORWARDS = unpatched(
    "forward",
    transformer_wan.WanTransformerBlock,
    transformer_wan_animate.WanTransformerBlock,
    WanVACETransformerBlock,
)


def make_lean(block: nn.Module) -> None:
    """Give a stock block the lean forward, inside any hooks that diffusers or accelerate has put on it."""
    if getattr(innermost_forward(block), "__func__", None) in _STOCK_FORWARDS:
        replace_innermost_forward(block, partial(lean_forward_of(block), block))


def make_stock(block: nn.Module) -> None:
    if is_lean(block):
        replace_innermost_forward(block, None)


def is_lean(block: nn.Module) -> bool:
    return getattr(innermost_forward(block), "func", None) in (forward, control_forward)


def lean_forward_of(block: nn.Module) -> Any:
    return control_forward if isinstance(block, WanVACETransformerBlock) else forward


def forward(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    """The lean forward of a Wan block, with the stock one's arguments."""
    if type(block).forward not in _STOCK_FORWARDS:  # A script has patched the class.
        return type(block).forward(block, hidden_states, encoder_hidden_states, temb, rotary_emb)
    return _transform(block, hidden_states, encoder_hidden_states, temb, rotary_emb)


def control_forward(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
) -> tuple[Tensor | None, Tensor]:
    """The forward of a VACE block: the same block on the control tokens, between two more projections."""
    control, rest = control_hidden_states, (temb, rotary_emb)
    if type(block).forward not in _STOCK_FORWARDS:
        return type(block).forward(block, hidden_states, encoder_hidden_states, control, *rest)
    if block.proj_in is not None:
        control = project(block.proj_in, control) + hidden_states
    control = _transform(block, control, encoder_hidden_states, *rest)
    return None if block.proj_out is None else project(block.proj_out, control), control


def _transform(block: Any, x: Tensor, context: Tensor, temb: Tensor, rotary_emb: Any) -> Tensor:
    """Run attention, cross-attention and feed-forward. `x` is (B, s, C), `temb` (B, 6, C) or (B, s, 6, C)."""
    modulation = block.scale_shift_table.to(temb.device).float() + (temb[:, None] if temb.ndim == 3 else temb)
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation.unbind(2)
    x = x.contiguous()
    x = gated_sum(x, block.attn1(_modulated(block.norm1, x, scale, shift), None, None, rotary_emb), gate)
    x = x + block.attn2(_normed(block.norm2, x), context, None, None)
    return gated_sum(x, _feed_forward(block.ffn, _modulated(block.norm3, x, ffn_scale, ffn_shift)), ffn_gate)


def _modulated(norm: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if is_unmodified(norm, FP32LayerNorm) and not norm.elementwise_affine:
        return modulated_norm(x, scale, shift, norm.eps)
    return (norm(x.float()) * (1 + scale) + shift).type_as(x)


def _normed(norm: Any, x: Tensor) -> Tensor:
    if is_unmodified(norm, FP32LayerNorm):
        return layer_norm(x, adapted(norm, "weight"), adapted(norm, "bias"), norm.eps)
    return norm(x.float()).type_as(x)


def _feed_forward(ffn: Any, x: Tensor) -> Tensor:
    if not (is_unmodified(ffn, FeedForward) and len(ffn.net) == 3 and is_unmodified(ffn.net[0], GELU)):
        return ffn(x)
    activation, dropout, down = ffn.net
    return project(down, dropout(activation.gelu(project(activation.proj, x))))
