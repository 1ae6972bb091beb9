"""Take a weight of any format apart into plain tensors, which can be copied, sent and sampled as bytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, singledispatch
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wan_sp.sp_backend.torch_internals import parameter_dict
from wan_sp.weights.layout import BlockWeights, Weight


class Parts(NamedTuple):
    """The plain tensors inside one weight."""

    tensors: list[Weight]
    join: Callable[[Sequence[Tensor]], Tensor]
    """Builds the weight around copies of `tensors`. It keeps none of the originals alive."""

    @classmethod
    def plain(cls, source: Tensor, dtype: torch.dtype) -> "Parts":
        """Return the one part of a plain tensor, which is cast to `dtype` as it is copied."""
        return cls([Weight(source, dtype)], itemgetter(0))

    @property
    def size(self) -> int:
        return sum(x.size for x in self.tensors)

    @property
    def assembler(self) -> "Assembler":
        return Assembler(len(self.tensors), self.join)

    def copy_to(self, device: torch.device) -> Tensor:
        return self.join([x.source.to(device, x.dtype, copy=True) for x in self.tensors])


class Assembler(NamedTuple):
    """Builds a weight from the next tensors of its block. Unlike `Parts`, it holds no memory."""

    length: int
    join: Callable[[Sequence[Tensor]], Tensor]

    def __call__(self, tensors: Iterator[Tensor]) -> Tensor:
        return self.join(list(islice(tensors, self.length)))


@singledispatch
def parts_of(x: Any) -> Parts:
    """Return the parts of a plain tensor or a tensor subclass. A subclass may register a way of its own."""
    if type(x) in (Tensor, nn.Parameter):
        return Parts.plain(x.detach(), x.dtype)
    if hasattr(x, "__tensor_flatten__"):
        return flattened(x)
    data = x.as_subclass(Tensor)  # Bytes with attributes, as some readers of GGUF make.
    return Parts([Weight(data, data.dtype)], partial(_as_subclass, type(x), dict(vars(x))))


def flattened(x: Any) -> Parts:
    """Return the parts of a tensor subclass that has torch's `__tensor_flatten__`."""
    names, context = x.__tensor_flatten__()
    inner = (getattr(x, name) for name in names)
    join = partial(_unflatten, type(x), names, context, x.shape)
    return Parts([Weight(each, each.dtype) for each in inner], join)


def _unflatten(kind: Any, names: list[str], context: Any, shape: Any, inner: Sequence[Tensor]) -> Tensor:
    return kind.__tensor_unflatten__(dict(zip(names, inner, strict=True)), context, shape, None)


def _as_subclass(kind: Any, attributes: dict[str, Any], inner: Sequence[Tensor]) -> Tensor:
    x = inner[0].as_subclass(kind)
    vars(x).update(attributes)
    return x


class ParamRef(NamedTuple):
    """One parameter of one layer, and the values that it is loaded from."""

    key: str
    """Its full name in the model."""
    layer: nn.Module
    leaf: str
    """Its name in the layer."""
    source: Tensor
    cast_to: torch.dtype | None = None
    """If given, the source is a plain tensor that the layer uses in this dtype."""

    @property
    def layer_name(self) -> str:
        return self.key.rpartition(".")[0]

    @property
    def parts(self) -> Parts:
        return Parts.plain(self.source, self.cast_to) if self.cast_to else parts_of(self.source)

    @property
    def bound(self) -> Tensor:
        """The tensor that the layer has now."""
        return parameter_dict(self.layer).get(self.leaf)  # type: ignore[return-value]

    def bind(self, x: Tensor) -> None:
        """Make `x` the layer's parameter, without copying it."""
        parameter_dict(self.layer)[self.leaf] = nn.Parameter(x, False) if type(x) is Tensor else x


Block = Sequence[ParamRef]
"""The weights that travel together, and are needed during one block's forward."""
Merge = Callable[[ParamRef, Tensor], Tensor]
"""Turns a copy of a source on the device into the weight that its layer is to have."""


def refs_of(layers: Iterable[tuple[Any, nn.Module]]) -> list[ParamRef]:
    """Return the parameters of these named layers. Each one's source is the tensor that it has now."""
    return [
        ParamRef(f"{name}.{leaf}".lstrip("."), layer, leaf, x)
        for name, layer in layers
        for leaf, x in parameter_dict(layer).items()
        if x is not None
    ]


def tensors_of(blocks: Sequence[Block]) -> list[BlockWeights]:
    """Return the plain tensors of each block's sources."""
    return [[x for ref in block for x in ref.parts.tensors] for block in blocks]


def bind_block(block: Block, weights: Sequence[Tensor]) -> None:
    for ref, weight in zip(block, weights, strict=True):
        ref.bind(weight)
