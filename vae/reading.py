"""Turn a host's Wan VAE layers into steps.

The steps read the layers' weights, and never call the layers. So a layer that would not compute what Wan's
own does is refused: one with a hook, a replaced method, another class or another setting.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.torch_internals import CONVOLUTION_METHOD, forward_hooks, unwrap_compiled
from wan_sp.vae import steps as s
from wan_sp.vae.steps import Filter, Step

_METHODS = ("forward", CONVOLUTION_METHOD)


class Block(NamedTuple):
    """A module that runs these layers in turn, and may add a shortcut of its input."""

    layers: Iterable[nn.Module]
    shortcut: nn.Module | None = None


def replaced_method(
    owner: object, names: Iterable[str], attributes: Mapping[str, Any] | None = None
) -> str | None:
    """Return the first of these methods that was replaced, in the object's `attributes` or on a class."""
    for name in names:
        own = (attributes or vars(owner)).get(name)
        if own is not None and getattr(own, "__func__", None) is not getattr(type(owner), name, ...):
            return name
        for kind in type(owner).__mro__:
            if name in vars(kind) and _home(vars(kind)[name]) != kind.__module__:
                return name
    return None


def _home(function: object) -> str | None:
    """Return the module in which a function was written. `functools.wraps` cannot disguise that."""
    return getattr(function, "__globals__", {}).get("__name__")


def change_to(layer: nn.Module, attributes: Mapping[str, Any] | None = None) -> str | None:
    """Say how code was attached to a layer, if any was."""
    if forward_hooks(layer):
        return "has a hook"
    return (name := replaced_method(layer, _METHODS, attributes)) and f"has had its {name} replaced"


@dataclass(frozen=True)
class Host:
    """How a host has built Wan's VAE. Its layers have the attributes of Wan's original code."""

    blocks: Mapping[type, Callable[[Any], Block]]
    kinds: Mapping[type, str]
    """What its other classes are: conv, conv2d, norm, resample, upsample, attention, average or repeat."""
    padding: Callable[[Any], tuple[int, ...]]
    """What a causal convolution adds: frames in front, and rows and columns on each side."""
    change_to: Callable[[Any], str | None] = change_to


_TORCH_KINDS: dict[type, str] = {
    nn.SiLU: "silu",
    nn.Dropout: "dropout",
    nn.Identity: "identity",
    nn.Upsample: "upsample",
    nn.ZeroPad2d: "pad",
}


class Reader:
    def __init__(
        self, vae: nn.Module, host: Host, tensors: Mapping[tuple[nn.Module, str], Tensor] | None = None
    ) -> None:
        """`tensors` stand in for the layers' weights of those names."""
        self._vae, self._host, self._tensors = vae, host, tensors or {}

    def steps(self, layers: Iterable[nn.Module]) -> list[Step]:
        """Return the steps of these layers of the VAE, or raise `UnsupportedError`."""
        steps: list[Step] = []
        parts = self._unfolded(layers)
        for part in parts:
            if isinstance(part, Block):
                assert part.shortcut is not None
                steps += [s.Fork(), *self.steps(part.layers), self._join(part.shortcut)]
            elif (kind := self._kind(part)) == "norm":
                self._expect(next(parts, part), "silu")
                steps.append(s.Conv(*self._causal(next(parts, part)), self._gamma(part)))
            elif kind == "resample":
                steps += self._resample(part)
            elif kind == "attention":
                filters = (Filter(*self._flat(conv, size=1)) for conv in (part.to_qkv, part.proj))
                steps.append(s.Attention(self._gamma(part.norm), *filters))
            else:
                steps.append(s.Conv(*self._causal(part)))
        return steps

    def _unfolded(self, layers: Iterable[nn.Module]) -> Iterator[Any]:
        """Yield the layers that compute something, and the blocks that have a shortcut."""
        for layer in map(unwrap_compiled, layers):
            kind = self._kind(layer)
            if kind == "block":
                block = self._host.blocks.get(type(layer), Block)(layer)
                yield from self._unfolded(block.layers) if block.shortcut is None else [block]
            elif kind == "dropout":
                self._require(layer, not (layer.training and layer.p), "drops values at random")
            elif kind != "identity":
                yield layer

    def _join(self, layer: Any) -> Step:
        kind = self._kind(layer)
        if kind in ("average", "repeat"):
            join = s.JoinAveraged if kind == "average" else s.JoinRepeated
            return join(layer.out_channels, layer.factor_t, layer.factor_s)
        if kind == "identity":
            return s.Join()
        projection = Filter(*self._causal(layer))
        self._require(layer, layer.kernel_size == (1, 1, 1))
        return s.JoinProjected(projection)

    def _resample(self, layer: Any) -> list[Step]:
        parts = list(self._unfolded([layer.resample]))
        self._require(layer, len(parts) == 2)
        first, conv = parts
        if layer.mode.startswith("upsample"):
            self._expect(first, "upsample")
            self._require(first, first.mode.startswith("nearest") and first.scale_factor in (2, (2, 2)))
            in_time = [s.DoubleFrames(*self._in_time(layer, 1))] if layer.mode == "upsample3d" else []
            return [*in_time, s.Upsample(*self._flat(conv, size=3, padding=1))]
        self._expect(first, "pad")
        self._require(first, tuple(first.padding) == (0, 1, 0, 1) and not first.value)
        halving = [s.HalveFrames(*self._in_time(layer, 2))] if layer.mode == "downsample3d" else []
        return [s.Downsample(*self._flat(conv, size=3, stride=2)), *halving]

    def _in_time(self, resampler: Any, stride: int) -> tuple[Tensor, Tensor]:
        tensors = self._causal(resampler.time_conv, stride)
        self._require(resampler.time_conv, resampler.time_conv.kernel_size == (3, 1, 1))
        return tensors

    def _causal(self, conv: Any, stride: int = 1) -> tuple[Tensor, Tensor]:
        self._expect(conv, "conv")
        frames, rows, columns = conv.kernel_size
        padding = frames - 1 if stride == 1 else 0, rows // 2, columns // 2
        self._require(conv, conv.stride == (stride, 1, 1) and self._host.padding(conv) == padding)
        return self._filter(conv)

    def _flat(self, conv: Any, size: int, stride: int = 1, padding: int = 0) -> tuple[Tensor, Tensor]:
        self._expect(conv, "conv2d")
        self._require(
            conv,
            (conv.kernel_size, conv.stride, conv.padding) == tuple((x, x) for x in (size, stride, padding)),
        )
        return self._filter(conv)

    def _filter(self, conv: Any) -> tuple[Tensor, Tensor]:
        self._require(conv, conv.padding_mode == "zeros", f"has the padding mode {conv.padding_mode!r}")
        self._require(conv, conv.groups == 1 and set(conv.dilation) == {1} and conv.bias is not None)
        return self._tensor(conv, "weight"), self._tensor(conv, "bias")

    def _gamma(self, norm: Any) -> Tensor:
        self._expect(norm, "norm")
        has_bias = isinstance(norm.bias, Tensor) or norm.bias
        self._require(
            norm, norm.channel_first and not has_bias and math.isclose(norm.scale**2, len(norm.gamma))
        )
        return self._tensor(norm, "gamma")

    def _tensor(self, layer: nn.Module, name: str) -> Tensor:
        tensor = self._tensors.get((layer, name), getattr(layer, name))
        is_plain = tensor.is_floating_point() and not hasattr(tensor, "__tensor_flatten__")
        self._require(layer, is_plain, "is quantized")
        return tensor

    def _kind(self, layer: nn.Module) -> str:
        if type(layer) is nn.Sequential or type(layer) in self._host.blocks:
            kind = "block"
        elif not (kind := self._host.kinds.get(type(layer)) or _TORCH_KINDS.get(type(layer), "")):
            self._refuse(layer, f"is a {type(layer).__name__}")
        if change := self._host.change_to(layer):
            self._refuse(layer, change)
        return kind

    def _expect(self, layer: Any, kind: str) -> None:
        self._require(layer, isinstance(layer, nn.Module) and self._kind(layer) == kind, "is out of place")

    def _require(
        self, layer: nn.Module, holds: object, otherwise: str = "is set up unlike Wan's own"
    ) -> None:
        if not holds:
            self._refuse(layer, otherwise)

    def _refuse(self, layer: nn.Module, reason: str) -> NoReturn:
        name = next((name for name, each in self._vae.named_modules() if each is layer), type(layer).__name__)
        raise UnsupportedError(f"The VAE's layer {name!r} {reason}")
