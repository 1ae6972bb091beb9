"""Estimate the memory that a forward of ComfyUI's model needs on a rank, beside the weights."""

from typing import Any

import torch

from wan_sp.nodes.families import blocks_of, family_of, widths_of
from wan_sp.nodes.families.family import linear_layers
from wan_sp.nodes.protocol import Load
from wan_sp.sp_backend.attention.choice import AttentionSize, may_send_input
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.partition import split

_FP32 = torch.float32.itemsize


class Activations:
    """The estimate for one model, as it was loaded."""

    def __init__(self, model: Any) -> None:
        self._family, (self._width, self._hidden) = family_of(model), widths_of(model)
        self._split_widths = self._family.split_widths(model)
        self._largest = max(x.in_features * x.out_features for x in linear_layers(blocks_of(model)[0]))
        self._heads = getattr(model, self._family.heads) if self._family.heads else 0

    def bytes_for(self, load: Load, group: Group) -> int:
        """Return this rank's peak: in a block, which may cast or merge its largest weight, or before them."""
        (tokens, dtype), own, width = load, load.own_tokens(group), self._width
        values = own * (self._split_widths * width + 2 * self._hidden)
        values += tokens * self._family.whole_widths * width
        in_a_block = values * dtype.itemsize + 2 * self._largest * _FP32
        embedding = tokens * width * (_FP32 + dtype.itemsize)  # It is not split.
        shares = tuple(map(len, split(range(tokens), group.speeds)))
        size = AttentionSize(1, shares, self._heads, width, dtype.itemsize)
        # The input exchange has whole keys and values. Plain torch rotates the keys in two fp32 copies.
        has_whole_keys = self._heads and may_send_input(size, group)
        whole_keys = (7 * tokens + 3 * own) * width * dtype.itemsize if has_whole_keys else 0
        return max(in_a_block, embedding, whole_keys) + HEADROOM_BYTES
