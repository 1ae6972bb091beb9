"""Estimate the memory that a transformer's forward needs on a rank, beside the weights."""

from typing import Any

import torch

from wan_sp.models.transformer.rope import Positions
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.partition import split


def activation_bytes(config: Any, tokens: int, dtype: torch.dtype, timestep_per_token: bool) -> int:
    """Estimate the memory of a forward on this many tokens. `benchmarks/memory.py gpu` checks it."""
    width = config.num_attention_heads * config.attention_head_dim
    per_value = 20 + 6 * dtype.itemsize + (32 + 4 * dtype.itemsize) * timestep_per_token
    if hints := len(config.get("vace_layers", ())):  # All are made before the first block takes one.
        per_value += (hints + 2) * dtype.itemsize
    return tokens * width * per_value + 2 * width * config.ffn_dim * dtype.itemsize + HEADROOM_BYTES


def new_kv_cache_bytes(config: Any, block: Any, rotary: object, dtype: torch.dtype) -> int:
    """Return the bytes of KV cache that the first forward of a stream will allocate."""
    layout = rotary.layout if isinstance(rotary, Positions) else None
    if layout is None or (cached := layout.frame_metadata.cache) is None or cached.holds(block.attn1):
        return 0
    size, group = layout.token_order.frame_size, layout.group
    run = split(range(config.num_attention_heads * size), group.speeds)[group.rank]
    heads, tokens = -(-run.stop // size) - run.start // size, (cached.sink + cached.window) * size
    per_head = 2 * config.num_layers * layout.video[0] * tokens * config.attention_head_dim
    return heads * per_head * dtype.itemsize
