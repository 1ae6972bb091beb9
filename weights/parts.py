"""Take a weight of any format apart into plain tensors, which can be copied, sent and sampled as bytes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.nodes.common.weights.merged_weight import MergedWeight
from wan_sp.sp_backend.torch_internals import parameter_dict
from wan_sp.weights.prefetch import Weight

_PROBED_BYTES = 256


class Parts(NamedTuple):
    tensors: list[Weight]
    join: Callable[[Sequence[Tensor]], Tensor]
    """Builds the weight around copies of `tensors`. It keeps none of the originals alive."""

    @property
    def size(self) -> int:
        return sum(x.size for x in self.tensors)

    def copy_to(self, device: torch.device) -> Tensor:
        return self.join([x.source.to(device, x.dtype, copy=True) for x in self.tensors])


def parts_of(x: Any) -> Parts:
    if isinstance(x, LazyWeight) and x.stored_as is None:
        return Parts([Weight(x.stored, x.dtype)], itemgetter(0))
    join: Callable[..., Tensor]
    if type(x) in (Tensor, nn.Parameter):
        inner, join = [x.detach()], itemgetter(0)
    elif hasattr(x, "__tensor_flatten__"):
        names, context = x.__tensor_flatten__()
        inner = [getattr(x, name) for name in names]
        join = partial(_unflatten, type(x), names, context, x.shape)
    else:  # Bytes with attributes, as ComfyUI-GGUF's are.
        inner, join = [x.as_subclass(Tensor)], partial(_as_subclass, type(x), dict(vars(x)))
    return Parts([Weight(each, each.dtype) for each in inner], join)


def _unflatten(kind: Any, names: list[str], context: Any, shape: Any, inner: Sequence[Tensor]) -> Tensor:
    return kind.__tensor_unflatten__(dict(zip(names, inner, strict=True)), context, shape, None)


def _as_subclass(kind: Any, attributes: dict[str, Any], inner: Sequence[Tensor]) -> Tensor:
    x = inner[0].as_subclass(kind)
    vars(x).update(attributes)
    return x


def bytes_of(x: Tensor) -> Tensor:
    return x.reshape(-1).view(torch.uint8)


class Slot(NamedTuple):
    """One parameter of one layer."""

    key: str
    """Its name in a patcher."""
    layer: nn.Module
    leaf: str
    source: Tensor
    """Its values as they were loaded."""

    @property
    def layer_name(self) -> str:
        return self.key.rpartition(".")[0]

    @property
    def bound(self) -> Tensor:
        """What the layer has now."""
        return parameter_dict(self.layer).get(self.leaf)  # type: ignore[return-value]

    def bind(self, x: Tensor) -> None:
        parameter_dict(self.layer)[self.leaf] = nn.Parameter(x, False) if type(x) is Tensor else x


def slots_of(layers: Iterable[tuple[Any, nn.Module]]) -> list[Slot]:
    """Return the parameters of these named layers."""
    return [
        Slot(f"{name}.{leaf}".lstrip("."), layer, leaf, x.source if type(x) is MergedWeight else x)
        for name, layer in layers
        for leaf, x in parameter_dict(layer).items()
        if x is not None
    ]


class WriteProbe:
    """Tells whether weights have been replaced or written to since it was made, by some bytes of each.

    Version counters cannot: inference tensors have none, and a write through `.data` passes them by.
    """

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._bound = [(slot, slot.bound) for slot in slots]
        flats = [bytes_of(x.source) for _, bound in self._bound for x in parts_of(bound).tensors]
        # An odd step meets each of the bytes that make up a value.
        self._views = [x[:: len(x) // _PROBED_BYTES | 1] for x in flats]
        self._addresses = self._find_addresses()
        self._before = torch.cat(self._views)

    def _find_addresses(self) -> list[int]:
        return [x.data_ptr() for _, x in self._bound]

    def check(self) -> Tensor | bool:
        """Return whether one has changed, without waiting for the device."""
        if any(slot.bound is not x for slot, x in self._bound) or self._find_addresses() != self._addresses:
            return True
        return torch.cat(self._views).ne(self._before).any()
