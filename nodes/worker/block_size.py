"""The sizes of a model's block, from which its memory and the gain of splitting it are estimated."""

import math
from typing import Any

from wan_sp.nodes.comfy.attention import attends_in_8_bits
from wan_sp.nodes.comfy.self_attention import SelfAttention
from wan_sp.nodes.families import blocks_of, family_of, widths_of
from wan_sp.nodes.families.family import is_linear
from wan_sp.nodes.protocol import Load, SplitOptions
from wan_sp.sp_backend.attention.choice import AttentionSize, may_send_input, split_gain
from wan_sp.sp_backend.attention.vote import Kernels
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import split
from wan_sp.sp_backend.rates import LAUNCH_SECONDS

_USUAL_HEAD_SIZE = 128
_SPARSE_DENSITY = 0.3
"""About how much of dense attention the sparse node computes over a run, whose first steps are dense."""


class BlockSize:
    """That of a model's first block, as it was loaded."""

    def __init__(self, model: Any) -> None:
        family, blocks = family_of(model), blocks_of(model)
        self.width, self.hidden = widths_of(model)
        shapes = {
            name: (x.in_features, x.out_features) for name, x in blocks[0].named_modules() if is_linear(x)
        }
        self.largest = max(map(math.prod, shapes.values()))
        """The values of its largest weight."""
        self._layers = len(shapes)
        of_the_video = (x for name, x in shapes.items() if not name.startswith(family.beside_the_video))
        self._values = sum(math.prod(x) for x in of_the_video if self.width in x)
        attentions = [SelfAttention.of(x, family.self_attention) for x in blocks]
        self._attention = attentions[0] if all(attentions) else None
        self._has_8_bit_weights = bool(self._attention and self._attention.has_8_bit_weights)

    def may_have_whole_keys(self, load: Load, group: Group) -> bool:
        """Whether a rank may project the keys and values of all the tokens."""
        is_separate = self._attention is not None and not self._attention.is_fused
        return is_separate and may_send_input(self._size(load, group), group)

    def gain(self, load: Load, options: SplitOptions, group: Group, is_resident: bool) -> float:
        """Estimate how many times faster the group is than its first rank alone.

        Unless the model `is_resident` on that rank, its uploads would bound it sooner than the host.
        """
        size = self._size(load, group)._replace(in_fp8=options.fp8_exchange)
        kernels = Kernels(attends_in_8_bits(options.attention), rounds_input=self._has_8_bit_weights)
        may_send = self._attention is not None and options.compile is None
        if load.is_sparse:
            size = size._replace(density=_SPARSE_DENSITY)
        launch = self._layers * LAUNCH_SECONDS * (is_resident and group.device.type == "cuda")
        return split_gain(size, self._values, group, kernels, may_send, launch)

    def _size(self, load: Load, group: Group) -> AttentionSize:
        shares, x = tuple(map(len, split(range(load.tokens), group.speeds))), self._attention
        size = AttentionSize(1, shares, self.width // _USUAL_HEAD_SIZE, self.width, load.dtype.itemsize)
        if x is None:
            return size
        fused_input = self.width * x.is_fused
        return size._replace(heads=x.heads, width=x.width, fused_input=fused_input, is_staged=x.is_staged)
