"""Wan's cross-attention to the prompt and the image. Every rank has both whole, so it exchanges nothing.

Shapes:  B batch    s this rank's tokens    L tokens of the context    H heads    D head size
"""

from typing import Any

from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_wan import WanAttention
from torch import Tensor, nn

from wan_sp.models.attention_backends import backend_name
from wan_sp.models.layers.linear import Input, prepared, project
from wan_sp.models.patching import attention_backend_of
from wan_sp.models.transformer.attention import LeanProcessor
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.models.transformer.projections import rms_normed
from wan_sp.models.transformer.sparse_attention import is_sparse
from wan_sp.ops.attention import NATIVE, is_8_bit

_TEXT_TOKENS = 512
"""With an image, stock takes this many of the context's last tokens for the text."""


class CrossProcessor(LeanProcessor):
    layout: TokenLayout | None = None
    """That of the forward, if the queries must be gathered for a sparse kernel.

    Such a kernel takes no more queries than keys, so they are few.
    """

    def follow(self, layout: TokenLayout) -> None:
        """Prepare for a forward with this layout."""
        is_needed = layout.group.size > 1 and is_sparse(attention_backend_of(self))
        if is_needed or self.layout:
            self.layout = layout if is_needed else None

    def __call__(
        self,
        attn: WanAttention,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
    ) -> Tensor:
        others = encoder_hidden_states, attention_mask, rotary_emb
        if layout := self.layout:
            return layout.split_sequence(self._attend(attn, layout.gather_sequence(hidden_states), *others))
        return self._attend(attn, hidden_states, *others)

    def _attend(
        self, attn: WanAttention, hidden_states: Tensor, context: Any, attention_mask: Any, rotary_emb: Any
    ) -> Tensor:
        is_plain = attention_mask is None and rotary_emb is None
        if context is None or not is_plain or attn.fused_projections or self.needs_stock(attn):
            return self.stock(attn, hidden_states, context, attention_mask, rotary_emb)
        if attn.add_k_proj is None:
            return cross_attend(attn, hidden_states, context, None, attention_backend_of(self))
        image, text = context.tensor_split([context.shape[1] - _TEXT_TOKENS], dim=1)
        return cross_attend(attn, hidden_states, text, image, attention_backend_of(self))


def cross_attend(attn: WanAttention, x: Tensor, text: Tensor, image: Tensor | None, backend: Any) -> Tensor:
    """Attend from `x` (B, s, H x D) to the text and the image, each (B, L, H x D)."""
    query = rms_normed(attn.norm_q, project(attn.to_q, x))

    def attend(context: Tensor, to_k: nn.Module, norm_k: nn.Module, to_v: nn.Module, backend: Any) -> Tensor:
        shared = Input(context.contiguous())
        key, value = rms_normed(norm_k, prepared(to_k, context)(shared)), prepared(to_v, context)(shared)
        by_head = (each.unflatten(2, (attn.heads, -1)) for each in (query, key, value))
        return dispatch_attention_fn(*by_head, backend=backend).flatten(2).type_as(query)

    attended = attend(text, attn.to_k, attn.norm_k, attn.to_v, backend)
    if image is not None:
        layers = attn.add_k_proj, attn.norm_added_k, attn.add_v_proj
        attended = attended + attend(image, *layers, _in_full_precision(backend))
    return attn.to_out[1](project(attn.to_out[0], attended))


def _in_full_precision(backend: Any) -> Any:
    """Replace an 8-bit kernel with torch's own. SageAttention can give NaN on an image's few tokens."""
    return NATIVE.name if is_8_bit(backend_name(backend)) else backend
