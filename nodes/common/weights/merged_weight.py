"""A parameter that has the values of a loaded model's, but is copied and merged only when they are read."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.common.weights.lazy_weight import DeferredTensor
from wan_sp.sp_backend.torch_internals import make_wrapper_tensor
from wan_sp.weights.parts import ParamRef, refs_of

_PLAIN_VALUES = (str, int, tuple)
"""The attributes of a weight that merging leaves as they are: its layout's name, its GGUF type."""
_READING_MEMORY = (
    *("to", "cpu", "cuda", "dequantize", "as_subclass", "numpy", "tolist", "data_ptr", "untyped_storage"),
    *("__dlpack__", "__dlpack_device__", "__reduce_ex__"),
)
"""The methods of a tensor that reach its memory with no operator, or that a quantized one overrides."""


class MergedWeight(DeferredTensor):
    """Stands for `source` with its patches merged. Its shape, dtype and device can be read for free.

    Fused kernels ask whether a weight is quantized, and then take its insides. So it passes for an instance
    of its source's class, and has the merged weight's attributes.

    Args:
        read: Returns the merged weight, which has this `shape` and `dtype` and is on `device`.
    """

    IS_WRITABLE = True
    source: Tensor
    read: Callable[[], Tensor]

    def __new__(
        cls,
        source: Tensor,
        read: Callable[[], Tensor],
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "MergedWeight":
        self = make_wrapper_tensor(cls, shape, dtype, device)
        self.source, self.read = source, read
        return self

    def dense(self) -> Tensor:
        return self.read()

    def alias(self) -> "MergedWeight":
        return MergedWeight(self.source, self.read, self.shape, self.dtype, self.device)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind = type(self.source)
        return MergedWeight if kind in (Tensor, nn.Parameter) or issubclass(kind, DeferredTensor) else kind

    def __getattr__(self, name: str) -> Any:
        if self.__class__ is MergedWeight:
            raise AttributeError(name)
        value = getattr(self.source, name, None)
        return value if isinstance(value, _PLAIN_VALUES) else getattr(self.read(), name)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.itemsize if self.__class__ is MergedWeight else self.source.nbytes

    def __setitem__(self, index: Any, value: Any) -> None:
        self.read()[index] = value

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        self.read().data = other.read() if type(other) is MergedWeight else other

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MergedWeight({tuple(self.shape)}, {self.dtype})"

    # Whatever copies it or takes it apart gets the merged weight.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.read().clone(), requires_grad=False)

    @property
    def merged(self) -> Tensor:
        return self.read()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["merged"], None

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], *_: object) -> Tensor:
        return inner["merged"]


def source_refs(layers: Iterable[tuple[Any, nn.Module]]) -> list[ParamRef]:
    """Return the parameters of these named layers, with the source of each `MergedWeight` as its source."""
    return [
        x._replace(source=x.source.source) if type(x.source) is MergedWeight else x for x in refs_of(layers)
    ]


def _of_the_merged_weight(method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.read(), method)(*args, **kwargs)


for _method in _READING_MEMORY:
    setattr(MergedWeight, _method, _of_the_merged_weight(_method))
