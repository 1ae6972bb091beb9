"""Estimate the memory that a forward of ComfyUI's model needs on a rank, beside the weights."""

from typing import Any

import torch

from wan_sp.nodes.families import family_of
from wan_sp.nodes.protocol import Load
from wan_sp.nodes.worker.block_size import BlockSize
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import HEADROOM_BYTES

_FP32 = torch.float32.itemsize


class Activations:
    """The estimate for one model, as it was loaded."""

    def __init__(self, model: Any) -> None:
        self._family, self._block = family_of(model), BlockSize(model)
        self._split_widths = self._family.split_widths(model)

    def bytes_for(self, load: Load, group: Group) -> int:
        """Return this rank's peak: in a block, which may cast or merge its largest weight, or before them."""
        (tokens, dtype, _), own, block, width = load, load.own_tokens(group), self._block, self._block.width
        values = own * (self._split_widths * width + 2 * block.hidden)
        keys = self._family.key_widths * tokens + 3 * own
        with_whole_keys = keys * width * block.may_have_whole_keys(load, group)
        whole = tokens * self._family.whole_widths * width
        in_a_block = (values + whole) * dtype.itemsize + 2 * block.largest * _FP32
        embedding = tokens * width * (_FP32 + dtype.itemsize)  # It is not split.
        return max(in_a_block, embedding, (with_whole_keys + whole) * dtype.itemsize) + HEADROOM_BYTES
