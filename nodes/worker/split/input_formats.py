"""The formats in which self-attention's input travels: as it is, or as its layers would round it anyway."""

import functools
from typing import Any

import torch
from torch import Tensor

from wan_sp.nodes.comfy.rows import int8_parts, int8_rotation
from wan_sp.nodes.comfy.self_attention import SelfAttention
from wan_sp.ops import int8, kitchen
from wan_sp.ops.fused import FP8, dequantize_fp8, quantize_fp8

_SCALE_BYTES = torch.float32.itemsize
_TRIAL_TOKENS = 64


class InputFormat:
    """Tokens as they are. `project(layer, decode(encode(x)))` is to equal `layer(x)`."""

    def encode(self, x: Tensor) -> Tensor:
        return x

    def decode(self, sent: Tensor) -> Any:
        return sent

    def project(self, layer: Any, decoded: Any) -> Tensor:
        return layer(decoded)

    def trial_tokens(self, like: Tensor) -> Tensor:
        """Return tokens from below fp8's smallest normal number to beyond its largest."""
        return _trial_tokens(like.shape[-1], like.device)


class _Fp8(InputFormat):
    def __init__(self, scale: Tensor | None, like: Tensor) -> None:
        one = torch.ones((), device=like.device)
        self._scale, self._dtype = one if scale is None else scale.to(one).view(()), like.dtype

    def encode(self, x: Tensor) -> Tensor:
        """Return the bytes, which every operator can copy."""
        return quantize_fp8(x.flatten(0, -2), self._scale).view(torch.uint8).view(x.shape)

    def decode(self, sent: Tensor) -> Tensor:
        return dequantize_fp8(sent.contiguous(), FP8, self._scale, self._dtype)

    def trial_tokens(self, like: Tensor) -> Tensor:
        return super().trial_tokens(like) * self._scale


class _Int8(InputFormat):
    """Each token's integers, after the layers' rotation, and then the bytes of its scale."""

    def __init__(self, rotation: int, like: Tensor) -> None:
        self._rotation, self._dtype = rotation, like.dtype

    def encode(self, x: Tensor) -> Tensor:
        integers, scales = int8.quantize(x.flatten(0, -2), self._rotation)
        return torch.cat([integers, scales.reshape(-1, 1).view(torch.int8)], 1).unflatten(0, x.shape[:-1])

    def decode(self, sent: Tensor) -> tuple[Tensor, Tensor]:
        parts = sent.split([sent.shape[-1] - _SCALE_BYTES, _SCALE_BYTES], -1)
        integers, scales = (x.clone(memory_format=torch.contiguous_format) for x in parts)
        return integers, scales.view(torch.float32)

    def project(self, layer: Any, decoded: tuple[Tensor, Tensor]) -> Tensor:
        (integers, scales), (weight, weight_scales) = decoded, int8_parts(layer)
        bias = None if layer.bias is None else layer.bias.to(self._dtype)
        result = int8.matmul(
            integers.flatten(0, -2), weight, scales.view(-1, 1), weight_scales, bias, self._dtype
        )
        return result.unflatten(0, integers.shape[:-1])


def rounded_format(attention: SelfAttention, like: Tensor) -> InputFormat:
    """Return the format of an attention's 8-bit weights."""
    if attention.is_int8:
        return _Int8(int8_rotation(attention.key_layers[0]), like)
    return _Fp8(attention.input_scale, like)


def rounding_shows(attention: SelfAttention, like: Tensor) -> bool:
    """Whether sending its input in 8 bits changes any bit of the key and value layers' results.

    That depends on the file, the GPU, the flags and the patches, so it is tried.
    """
    form = rounded_format(attention, like)
    x = form.trial_tokens(like).to(like.dtype)
    decoded = form.decode(form.encode(x))
    return not all(torch.equal(layer(x), form.project(layer, decoded)) for layer in attention.key_layers)


@functools.cache
def _trial_tokens(width: int, device: torch.device) -> Tensor:
    sizes = torch.logspace(-3, 3, _TRIAL_TOKENS, device=device)[:, None]
    return kitchen.sample(device, torch.float32, 1, _TRIAL_TOKENS, width) * sizes
