"""The quantized formats: how a weight is dequantized, and how it is multiplied in low precision.

Shapes:  n rows of an input    I input features    O output features
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import gguf
import torch
from torch import Tensor

from wan_sp.ops import fused, kitchen
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.torch_internals import scaled_mm


class Scales(NamedTuple):
    """The scales of a quantized weight. All are fp32, except `blocks`."""

    weight: Tensor | None = None
    """One for the tensor, or one for each row. Never 0-d, which would be rounded to the weight's dtype."""
    blocks: Tensor | None = None
    """Bytes: one for each 16 or 32 values, in the order in which cuBLAS reads them."""
    input: Tensor | None = None
    """The input is divided by this before it is quantized."""
    smoothing: Tensor | None = None
    """(I): the input is first multiplied by this, as in AWQ."""


@dataclass(frozen=True)
class Format:
    """The storage format of one tensor. This base class is fp8 or any other cast, perhaps scaled."""

    kind: Any
    """The dtype or GGUF type of its values."""
    scales: Scales = Scales()  # noqa: RUF009 - it is a tuple
    allows_matmul: bool = False
    """Whether the file lets it be multiplied in its own precision."""

    option: ClassVar[str] = "fp8_matmul"
    """The option that turns that matmul on."""
    name: ClassVar[str] = "fp8"
    gpus: ClassVar[str] = "RTX 40 and later"
    capability: ClassVar[tuple[int, int]] = (8, 9)
    quantizes_by_row: ClassVar[bool] = True
    """Whether some rows of a quantized input are a quantized input too."""

    @property
    def is_cast(self) -> bool:
        return type(self) is Format and self.scales.weight is None

    def shape(self, data: Tensor) -> tuple[int, ...]:
        return tuple(data.shape)

    def dequantize(self, data: Tensor, dtype: torch.dtype, scales: Scales) -> Tensor:
        """Return the weight as a new tensor in `dtype`.

        `scales` are this format's, on the device of `data`.
        """
        return fused.dequantize_fp8(data, self.kind, scales.weight, dtype)

    def quantize_input(self, x: Tensor, scales: Scales) -> Any:
        """Quantize (n, I) for `multiply`. The scale is the file's, so that it is the same on every rank."""
        return fused.quantize_fp8(x, _or_one(scales.input, x))

    def multiply(self, x: Any, data: Tensor, scales: Scales, bias: Tensor) -> Tensor:
        """Multiply the result of `quantize_input` by the weight, giving (n, O) in the dtype of `bias`."""
        factors = x, data.view(FP8).t(), _or_one(scales.input, x), _or_one(scales.weight, x)
        if bias.itemsize == 2:
            return scaled_mm(*factors, bias=bias, out_dtype=bias.dtype)
        return scaled_mm(*factors, out_dtype=bias.dtype).add_(bias)  # cuBLAS takes no bias in fp32.

    @classmethod
    def _example(cls, weight: Tensor) -> tuple["Format", Tensor]:
        """Quantize `weight` in this format, to test the matmul with."""
        return cls(FP8), weight.to(FP8)


@dataclass(frozen=True)
class GGUF(Format):
    """Blocks of quantized values, each with its own scale."""

    original_shape: tuple[int, ...] | None = None
    """The weight's shape. Without it, each row of the data is a row of the weight."""

    @staticmethod
    def reads(kind: gguf.GGMLQuantizationType) -> bool:
        # ComfyUI's nodes need diffusers for no other format, and it takes seconds to import.
        from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

        return kind in SUPPORTED_GGUF_QUANT_TYPES

    def shape(self, data: Tensor) -> tuple[int, ...]:
        return self.original_shape or gguf.quant_shape_from_byte_shape(data.shape, self.kind)

    def dequantize(self, data: Tensor, dtype: torch.dtype, scales: Scales) -> Tensor:
        from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

        weight = dequantize_gguf_tensor(GGUFParameter(data, quant_type=self.kind))
        return weight.view(self.shape(data)).to(dtype)


@dataclass(frozen=True)
class Int8(Format):
    """int8, with a scale for the tensor or for each row. Its kernel quantizes the input itself."""

    rotated_in: int = 0
    """ConvRot: the size of the groups of features that were rotated by a Hadamard matrix."""

    option, name, gpus, capability = "low_bit_matmul", "int8", "RTX 20 and later", (7, 5)

    def dequantize(self, data: Tensor, dtype: torch.dtype, scales: Scales) -> Tensor:
        data = data.view(torch.int8)
        assert scales.weight is not None
        if not self.rotated_in:
            return torch.mul(data, scales.weight, out=torch.empty_like(data, dtype=dtype))
        code, by_row = kitchen.library().DTYPE_TO_CODE[dtype], scales.weight.expand(len(data), 1).contiguous()
        name = "dequantize_int8_convrot_weight_dtype"
        return kitchen.dequantize(name, dtype, data, by_row, self.rotated_in, code)

    def quantize_input(self, x: Tensor, scales: Scales) -> Any:
        return x

    def multiply(self, x: Any, data: Tensor, scales: Scales, bias: Tensor) -> Tensor:
        code = kitchen.library().DTYPE_TO_CODE[bias.dtype]
        operands = x.contiguous(), data.view(torch.int8), scales.weight, bias, code
        rotation = (True, self.rotated_in) if self.rotated_in else ()
        return kitchen.on_own_device(torch.ops.comfy_kitchen.int8_linear, *operands, *rotation)

    @classmethod
    def _example(cls, weight: Tensor) -> tuple[Format, Tensor]:
        with kitchen.library().use_backend("eager"):
            layout = kitchen.library().tensor.TensorWiseINT8Layout
            data, params = layout.quantize(weight, per_channel=True, convrot=True, convrot_groupsize=256)
        return cls(torch.int8, Scales(params.scale), rotated_in=256), data


class MXFP8(Format):
    """e4m3, with a power of two for each 32 values."""

    option, name, gpus, capability = "low_bit_matmul", "mxfp8", "RTX 50 and later", (10, 0)
    quantizes_by_row = False

    def dequantize(self, data: Tensor, dtype: torch.dtype, scales: Scales) -> Tensor:
        return kitchen.dequantize("dequantize_mxfp8", dtype, *self._weight(data, scales), dtype)

    def quantize_input(self, x: Tensor, scales: Scales) -> Any:
        return *kitchen.on_own_device(kitchen.library().quantize_mxfp8, x, len(x) % 32 != 0), len(x)

    def multiply(self, x: Any, data: Tensor, scales: Scales, bias: Tensor) -> Tensor:
        (rows, row_scales, count), (weight, weight_scales) = x, self._weight(data, scales)
        operands = rows, weight, row_scales, weight_scales, bias, bias.dtype
        return kitchen.on_own_device(kitchen.library().scaled_mm_mxfp8, *operands)[:count]

    @staticmethod
    def _weight(data: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
        assert scales.blocks is not None
        return data.view(FP8), scales.blocks.view(torch.float8_e8m0fnu)

    @classmethod
    def _example(cls, weight: Tensor) -> tuple[Format, Tensor]:
        data, blocks = kitchen.on_own_device(kitchen.library().quantize_mxfp8, weight)
        return cls(FP8, Scales(blocks=blocks)), data


class NVFP4(Format):
    """Two e2m1 values in a byte, with an e4m3 scale for each 16, and one in fp32 for the tensor."""

    option, name, gpus, capability = "low_bit_matmul", "nvfp4", "RTX 50 and later", (10, 0)
    quantizes_by_row = False
    _RANGE: ClassVar[float] = 6 * 448.0

    def shape(self, data: Tensor) -> tuple[int, ...]:
        return len(data), 2 * data.shape[1]

    def dequantize(self, data: Tensor, dtype: torch.dtype, scales: Scales) -> Tensor:
        weight = kitchen.dequantize("dequantize_nvfp4", dtype, data, *self._weight_scales(scales), dtype)
        return weight if scales.smoothing is None else weight.mul_(scales.smoothing)

    def quantize_input(self, x: Tensor, scales: Scales) -> Any:
        """Quantize (n, I) for `multiply`. Where the file gives no scale, it is taken from these rows."""
        if scales.smoothing is not None:
            x = x * scales.smoothing.to(x.dtype)
        if (scale := scales.input) is None:
            scale = torch.linalg.vector_norm(x, torch.inf).float().clamp(min=1e-12) / self._RANGE
        quantize = kitchen.library().quantize_nvfp4
        return *kitchen.on_own_device(quantize, x, scale, pad_16x=len(x) % 16 != 0), scale, len(x)

    def multiply(self, x: Any, data: Tensor, scales: Scales, bias: Tensor) -> Tensor:
        (rows, row_scales, scale, count), (weight_scale, blocks) = x, self._weight_scales(scales)
        operands = rows, data, scale, weight_scale, row_scales, blocks, bias, bias.dtype
        return kitchen.on_own_device(kitchen.library().scaled_mm_nvfp4, *operands)[:count]

    @staticmethod
    def _weight_scales(scales: Scales) -> tuple[Tensor, Tensor]:
        assert scales.weight is not None
        assert scales.blocks is not None
        return scales.weight.view(()), scales.blocks.view(FP8)

    @classmethod
    def _example(cls, weight: Tensor) -> tuple[Format, Tensor]:
        data, blocks, scale, _ = cls(torch.uint8).quantize_input(weight, Scales())
        return cls(torch.uint8, Scales(scale, blocks)), data


@cache
def matmul_obstacle(kind: type[Format], device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why `device` cannot multiply in this format, or None. A GPU that should be able to is tested."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < kind.capability:
        return f"the GPU has no {kind.name} matmul ({kind.gpus} do)"

    def run() -> tuple[Tensor, Tensor]:
        x, weight, bias = (kitchen.sample(device, dtype, *shape) for shape in ((40, 256), (128, 256), (128,)))
        stored_as, data = kind._example(weight)
        quantized = stored_as.quantize_input(x, stored_as.scales)
        return stored_as.multiply(quantized, data, stored_as.scales, bias), torch.addmm(bias, x, weight.t())

    failure = kitchen.try_kernel(run, tolerance=0.25)  # Four bits on both sides cost 0.14.
    return failure and f"the {kind.name} matmul does not work on {device} ({failure})"


def _or_one(scale: Tensor | None, like: Tensor) -> Tensor:
    return like.new_ones((), dtype=torch.float32) if scale is None else scale.view(())
