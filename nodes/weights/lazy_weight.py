"""A weight that stays as its file stores it, and is cast or dequantized each time that it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from wan_sp.models.layers.formats import Format, Scales
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.torch_internals import (
    HAS_COMPATIBLE_TYPE,
    NO_TORCH_FUNCTION,
    is_mutating,
    make_wrapper_tensor,
    tree_map_only,
)

_aten = torch.ops.aten


class LazyWeight(Tensor):
    """It has the shape and the dtype that the model wants, and takes no memory of its own.

    Args:
        stored_as: How `stored` is quantized, with at most the scale `weight`. None if it only needs a cast.
    """

    stored: Tensor
    scale: Tensor | None
    stored_as: Format | None

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, stored: Tensor, dtype: torch.dtype, stored_as: Format | None = None) -> "LazyWeight":
        shape = stored_as.shape(stored) if stored_as else stored.shape
        self = make_wrapper_tensor(cls, shape, dtype, stored.device)
        self.stored, self.stored_as, self.scale = stored, stored_as, stored_as and stored_as.scales.weight
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({tuple(self.shape)}, {self.dtype})"

    def dense(self) -> Tensor:
        """Return its values as a new plain tensor."""
        if self.stored_as is None:
            return self.stored.to(self.dtype, copy=True)
        return self.stored_as.dequantize(self.stored, self.dtype, self.stored_as.scales)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["stored"] if self.scale is None else ["stored", "scale"]
        return names, (self.dtype, self.stored_as and replace(self.stored_as, scales=Scales()))

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], context: Any, *_: object) -> "LazyWeight":
        dtype, stored_as = context
        scales = Scales(inner.get("scale"))
        return LazyWeight(inner["stored"], dtype, stored_as and replace(stored_as, scales=scales))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func.overloadpacket is _aten.to:  # Under inference mode it arrives whole, even with nothing to do.
            return func.decompose(*args, **options)
        if func is HAS_COMPATIBLE_TYPE:
            return type(args[0]) is type(args[1])
        if func in (_aten.detach.default, _aten.alias.default):
            return cls(args[0].stored, args[0].dtype, args[0].stored_as)
        if is_mutating(func) and isinstance(options.get("out", args[0]), cls):
            raise UnsupportedError(
                "A node edits a weight in place, but the workers read it from the file; bypass that node."
            )
        args, options = tree_map_only(cls, cls.dense, (args, options))
        return func(*args, **options)


def is_encoded(x: Tensor) -> bool:
    """Whether it is quantized in a way that ComfyUI's layers do not know."""
    return isinstance(x, LazyWeight) and x.stored_as is not None
