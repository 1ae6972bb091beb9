"""A weight that stays as its file stores it, and is cast or dequantized each time that it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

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
from wan_sp.weights.parts import Parts, flattened, parts_of

_aten = torch.ops.aten


class DeferredTensor(Tensor):
    """A tensor with no memory of its own. Each operator is given `dense()` in its place."""

    __torch_function__ = NO_TORCH_FUNCTION
    IS_WRITABLE: ClassVar[bool] = False
    """Whether a write to what `dense` returns lasts."""

    def dense(self) -> Tensor:
        """Return its values."""
        raise NotImplementedError

    def alias(self) -> "DeferredTensor":
        """Return another that stands for the same values."""
        raise NotImplementedError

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
            return args[0].alias()
        if not cls.IS_WRITABLE and is_mutating(func) and isinstance(options.get("out", args[0]), cls):
            raise UnsupportedError(
                "A node edits a weight in place, which Load Wan Model (multi-GPU) has left in its file; use "
                "the stock loader and Use All GPUs."
            )
        args, options = tree_map_only(cls, cls.dense, (args, options))
        return func(*args, **options)


class LazyWeight(DeferredTensor):
    """It has the shape and the dtype that the model wants, and takes no memory of its own.

    Args:
        stored_as: How `stored` is quantized, with at most the scale `weight`. None if it only needs a cast.
    """

    stored: Tensor
    scale: Tensor | None
    stored_as: Format | None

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

    def alias(self) -> "LazyWeight":
        return LazyWeight(self.stored, self.dtype, self.stored_as)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["stored"] if self.scale is None else ["stored", "scale"]
        return names, (self.dtype, self.stored_as and replace(self.stored_as, scales=Scales()))

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], context: Any, *_: object) -> "LazyWeight":
        dtype, stored_as = context
        scales = Scales(inner.get("scale"))
        return LazyWeight(inner["stored"], dtype, stored_as and replace(stored_as, scales=scales))


@parts_of.register
def _parts_of_lazy(x: LazyWeight) -> Parts:
    """A weight that only needs a cast gets it on its way to the device. An encoded one travels as it is."""
    return flattened(x) if is_encoded(x) else Parts.plain(x.stored, x.dtype)


def is_encoded(x: Tensor) -> bool:
    """Whether it is quantized in a way that ComfyUI's layers do not know."""
    return isinstance(x, LazyWeight) and x.stored_as is not None
