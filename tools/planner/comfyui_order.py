"""Make a traced transformer do the work of ComfyUI's Wan block, which the planner cannot import.

That block has the lean block's operators, with three differences. A norm and its modulation are two
kernels. Each fp8 layer rounds its own input. And attention is called with all of the queries, keys and
values. The exchanges, and the choice between them, are the code that our node runs. A ComfyUI test holds
the counts to those of the real block.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wan_sp.models.layers.linear import has_fp8_weight, project, reads_only_fp8
from wan_sp.models.registry import blocks_of
from wan_sp.models.transformer import block as lean_block
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.models.transformer.projections import rotated
from wan_sp.models.transformer.rope import Positions
from wan_sp.nodes.worker.split.whole_input import WholeInput
from wan_sp.ops.fused import layer_norm
from wan_sp.sp_backend.attention.choice import AttentionSize, Exchange, choose_exchange
from wan_sp.sp_backend.attention.vote import Kernels
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.sharded.attention import attend
from wan_sp.sp_backend.sharded.sharding import Sharding
from wan_sp.sp_backend.sharded.tensor import from_share, share_of


@contextmanager
def in_comfyui_order(model: nn.Module, is_sage: bool) -> Iterator[None]:
    """Run a parallelized model in ComfyUI's order for the length of a `with` block."""
    with ExitStack() as stack:
        stack.enter_context(patch_attr(lean_block, "modulated_norm", _norm_then_modulate))
        for attn in (block.attn1 for block in blocks_of(model)):
            stack.enter_context(patch_attr(attn, "forward", partial(_self_attention, attn, is_sage)))
        yield


def _norm_then_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift.to(x.dtype), layer_norm(x, None, None, eps), scale.to(x.dtype))


def _self_attention(attn: Any, is_sage: bool, x: Tensor, _context: None, _mask: None, rotary: Any) -> Tensor:
    def by_head(layer: nn.Module, x: Tensor) -> Tensor:
        return project(layer, x).unflatten(2, (attn.heads, -1))

    def query() -> Tensor:
        return rotated(attn, attn.norm_q, project(attn.to_q, x), *rotary[:2])

    def key(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotated(attn, attn.norm_k, project(attn.to_k, x), cos, sin)

    if not isinstance(rotary, Positions):
        attended = _kernel(query(), key(x, *rotary), by_head(attn.to_v, x), None)
        return project(attn.to_out[0], attended.flatten(2))

    layout = rotary.layout
    sharding = Sharding.by_frame(sum(layout.tokens), layout.grid[1] * layout.grid[2], layout.group)
    split = partial(from_share, axis=1, sharding=sharding)
    if (exchange := _exchange(attn, x, layout, is_sage)) == "ulysses":
        q: Tensor = split(query())
        k: Tensor = split(key(x, rotary.cos, rotary.sin))
        v: Tensor = split(by_head(attn.to_v, x))
    else:
        scale = torch.ones(()) if exchange == "fp8 input" else None
        to_k, to_v = partial(project, attn.to_k), partial(project, attn.to_v)
        whole = WholeInput(split(x), [to_k, to_v], scale)
        q = split(query())
        k = rotated(attn, attn.norm_k, whole.result(to_k), *rotary.of_all_ranks.table)
        v = whole.result(to_v).unflatten(2, (attn.heads, -1))
    attended = share_of(attend(_kernel, q, k, v, in_fp8=layout.fp8_exchange), 1, sharding)
    return project(attn.to_out[0], attended.flatten(2))


def _exchange(attn: Any, x: Tensor, layout: TokenLayout, is_sage: bool) -> Exchange:
    size = AttentionSize(
        len(x), layout.tokens, attn.heads, x.shape[2], 1 if layout.fp8_exchange else x.itemsize
    )
    kernels = Kernels(
        is_sage, rounds_to_fp8=has_fp8_weight(attn.to_k) and reads_only_fp8(attn.to_k, attn.to_v)
    )
    return choose_exchange(size, layout.group, None if layout.fp8_exchange else lambda: kernels)


def _kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
