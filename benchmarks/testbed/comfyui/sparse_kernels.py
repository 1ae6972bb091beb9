"""Importing this gives comfy-kitchen the sparse kernels that it lacks on a CPU.

Its chunked kernel needs a GPU, so here that is built from its eager operators. A release that is too old for
`sol_attn` gets a simple operator of that name, which also picks blocks of neighbours for each head.
"""

import comfy_kitchen
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

BLOCK = 64
DENSITY = 0.15
"""About the share of the scores that the real kernel computes."""


def best_blocks(
    q: Tensor, k: Tensor, v: Tensor, block_len: Tensor | None, coarse_gate: Tensor | None
) -> Tensor:
    """Each block of queries sees the blocks of keys that score above the average."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    of_query, of_key = (torch.arange(x.shape[2]) // BLOCK for x in (q, k))
    means = [torch.stack([block.mean(2) for block in x.split(BLOCK, 2)], 2) for x in (q, k, v)]
    scores = means[0] @ means[1].mT
    is_seen = (scores >= scores.mean(3, keepdim=True))[:, :, of_query][..., of_key]
    if block_len is not None:
        is_seen &= torch.arange(k.shape[2]) % BLOCK < block_len[of_key]
    output = F.scaled_dot_product_attention(q, k, v, is_seen).transpose(1, 2)
    if coarse_gate is not None:
        output = output + coarse_gate * F.scaled_dot_product_attention(*means)[:, :, of_query].transpose(1, 2)
    return output.contiguous()


def sol_attn_chunked(
    qkv_chunks, t, h, rope_freqs, qk_norm_weights, kmean=None, vscale=None, rope_eps=1e-6, **options
):
    """The real kernel rounds by the last step's statistics. Here they shift and scale, so that they show."""
    chunks = list(qkv_chunks() if callable(qkv_chunks) else qkv_chunks)
    assert all(type(x) is Tensor for x in chunks), "The real kernel reads their memory."
    q, k, v = torch.cat(chunks).view(1, t, 3, h, -1).unbind(2)
    rotated = 2 * rope_freqs.shape[-3]
    q, k = comfy_kitchen.rms_rope_split_half(q, k, rope_freqs, *qk_norm_weights, rope_eps, rot_dim=rotated)
    found = k[0].float().mean(0), v[0].float().abs().amax(0)
    if kmean is not None:
        q, v = q + kmean.to(q), v * (vscale / found[1]).to(v)
    return comfy_kitchen.sol_attn(q, k, v, **options), *found


if not hasattr(comfy_kitchen, "sol_attn"):
    operator = torch.library.custom_op("comfy_kitchen::sol_attn", best_blocks, mutates_args=())
    operator.register_fake(lambda q, *_: q.new_empty(q.shape))
    comfy_kitchen.sol_attn = lambda q, k, v, block_len=None, coarse_gate=None, **_: operator(
        q, k, v, block_len, coarse_gate
    )
comfy_kitchen.sol_attn_chunked = sol_attn_chunked


@register_flop_formula(torch.ops.comfy_kitchen.sol_attn)
def _flops(q, k, *_, **__):
    return int(DENSITY * 4 * q.numel() * k[1])
