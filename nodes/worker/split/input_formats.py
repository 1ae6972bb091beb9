"""The formats in which self-attention's input travels: as it is, or as its layers would round it anyway."""

import functools
from typing import Any

import torch
from torch import Tensor

from wan_sp.nodes.comfy.rows import int8_parts, int8_rotation
from wan_sp.nodes.comfy.self_attention import SelfAttention
from wan_sp.ops import kitchen
from wan_sp.ops.fused import FP8, dequantize_fp8, quantize_fp8

_SCALE_BYTES = torch.float32.itemsize
_TRIAL_TOKENS = 64


class InputFormat:
    """Tokens as they are. `project(layer, decode(encode(x)))` is to equal `layer(x)`."""

    def encode(self, x: Tensor) -> Tensor:
        return x

    def decode(self, sent: Tensor) -> Tensor:
        return sent

    def project(self, layer: Any, decoded: Tensor) -> Tensor:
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
    """Each token's integers, after the layers' rotation, and then the bytes of its scale.

    comfy-kitchen's matmul takes no integers. But it rounds their product with the scale back to the same.
    """

    def __init__(self, rotation: int, like: Tensor) -> None:
        self._rotation, self._dtype = rotation, like.dtype

    def encode(self, x: Tensor) -> Tensor:
        tokens, operators = x.flatten(0, -2), torch.ops.comfy_kitchen
        if self._rotation:  # It is named for weights, and is the kernel that the matmul rounds its input by.
            integers, scales = operators.quantize_int8_convrot_weight(tokens, self._rotation)
        else:
            integers, scales = operators.quantize_int8_rowwise(tokens)
        scales = scales.reshape(-1, 1).view(torch.int8)
        return torch.cat([integers, scales], 1).unflatten(0, x.shape[:-1])

    def decode(self, sent: Tensor) -> Tensor:
        scales = sent[..., -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
        return sent[..., :-_SCALE_BYTES] * scales

    def project(self, layer: Any, decoded: Tensor) -> Tensor:
        bias = None if layer.bias is None else layer.bias.to(self._dtype)
        code = kitchen.library().DTYPE_TO_CODE[self._dtype]
        return torch.ops.comfy_kitchen.int8_linear(decoded, *int8_parts(layer), bias, code)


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
