"""A view of the self-attention in one of ComfyUI's blocks."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import is_int8, is_scaled_fp8
from wan_sp.nodes.families.family import AttentionNames
from wan_sp.ops.fused import FP8


class SelfAttention(NamedTuple):
    """What `AttentionNames` names in one block."""

    module: nn.Module
    heads: int
    layers: tuple[Any, ...]
    methods: tuple[str, ...]
    is_staged: bool

    @classmethod
    def of(cls, block: nn.Module, names: AttentionNames | None) -> "SelfAttention | None":
        """Return None unless the block has all that is named."""
        if names is None:
            return None
        try:
            module = block.get_submodule(names.module)
            heads, *layers = attrgetter(names.heads, *names.layers)(module)
        except AttributeError:
            return None
        return cls(module, heads, tuple(layers), tuple(names.methods), names.is_staged)

    @property
    def is_fused(self) -> bool:
        return len(self.layers) == 1

    @property
    def width(self) -> int:
        """Of all the heads."""
        return self.layers[0].out_features * len(self.layers) // 3

    @property
    def key_layers(self) -> Sequence[Any]:
        """The layers that give the keys and the values."""
        return self.layers[-2:]

    @property
    def has_stock_methods(self) -> bool:
        kind, own = type(self.module), vars(self.module)
        homes = (getattr(getattr(kind, name, None), "__module__", None) for name in self.methods)
        return own.keys().isdisjoint(self.methods) and all(str(x).startswith("comfy.") for x in homes)

    @property
    def is_int8(self) -> bool:
        return all(map(is_int8, self.key_layers))

    @property
    def has_8_bit_weights(self) -> bool:
        """Whether the key and value weights are stored so. They need not be on the device."""
        return self.is_int8 or all(
            is_scaled_fp8(layer) or getattr(getattr(layer, "weight", None), "dtype", None) == FP8
            for layer in self.key_layers
        )

    @property
    def patch_counts(self) -> tuple[int, ...]:
        """How many patches the key and the value layer apply to their weights at each call."""
        return tuple(len(getattr(layer, "weight_function", ())) for layer in self.key_layers)

    @property
    def input_scale(self) -> Tensor | None:
        """The scale by which the key layer rounds its input to fp8, if its file has one."""
        return getattr(self.key_layers[0], "input_scale", None)
