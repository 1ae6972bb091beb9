"""The quantised formats, and the linear layer that keeps its weight in one of them."""

import json
from dataclasses import dataclass
from typing import Any

import gguf
import torch
import torch.nn.functional as F
from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter, dequantize_gguf_tensor
from torch import Tensor, nn

from wan_sp.pipelines.checkpoints.files import Stored
from wan_sp.sp_backend.errors import InputError, UnsupportedError

FP8 = torch.float8_e4m3fn
_FORMATS = {"float8_e4m3fn": FP8, "float8_e5m2": torch.float8_e5m2, "int8_tensorwise": torch.int8}
_SCALES, _INPUT_SCALES = ("weight_scale", "scale_weight"), ("input_scale", "scale_input")
_MARK = "scaled_fp8"


@dataclass(frozen=True)
class Format:
    """How the bytes of one tensor are to be read."""

    kind: torch.dtype | gguf.GGMLQuantizationType
    scale: Tensor | None = None
    """One for the tensor, or one for each row. Never 0-d, which would be rounded to the weight's dtype."""
    input_scale: float = 1.0
    allows_fp8_matmul: bool = False

    @property
    def is_cast(self) -> bool:
        return isinstance(self.kind, torch.dtype) and self.scale is None

    def shape(self, data: Tensor) -> tuple[int, ...]:
        if isinstance(self.kind, torch.dtype):
            return tuple(data.shape)
        return gguf.quant_shape_from_byte_shape(data.shape, self.kind)

    def dequantise(self, data: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
        """`scale` is this format's, on the device of `data`."""
        if not isinstance(self.kind, torch.dtype):
            return dequantize_gguf_tensor(GGUFParameter(data, quant_type=self.kind)).to(dtype)
        weight = data.view(self.kind).to(dtype)
        return weight if scale is None else weight.mul_(scale)


def split_formats(stored: Stored) -> tuple[dict[str, Tensor], dict[str, Format]]:
    """The tensors without the marks of quantisation, and the format of each that is quantised."""
    tensors, formats = dict(stored.tensors), {}
    marks = [tensors.pop(key) for key in list(tensors) if key.endswith(_MARK)]
    exact_only = any(mark.numel() == 2 for mark in marks)  # ComfyUI's way to say: no fp8 matmul.
    described = _parse(stored, stored.metadata.get("_quantization_metadata", "{}")).get("layers", {})
    for key, data in stored.tensors.items():
        layer, _, leaf = key.rpartition(".")
        if ggml_type := stored.ggml_types.get(key):
            if ggml_type not in SUPPORTED_GGUF_QUANT_TYPES:
                raise _unread(stored, ggml_type.name)
            formats[key] = Format(ggml_type)
        elif leaf == "weight":
            notes = described.get(layer) or described.get(layer.removeprefix("model.diffusion_model."), {})
            if (note := tensors.pop(f"{layer}.comfy_quant", None)) is not None:
                notes = _parse(stored, note.numpy().tobytes())
            scale, input_scale = (_pop(tensors, layer, leaves) for leaves in (_SCALES, _INPUT_SCALES))
            if kind := _kind(stored, key, data, scale, notes):
                is_plain = scale is None or scale.numel() == 1
                formats[key] = Format(
                    kind,
                    None if scale is None else scale.float().reshape(-1, *[1] * (data.ndim - 1)).clone(),
                    1.0 if input_scale is None else input_scale.float().item(),
                    kind == FP8 and is_plain and not (exact_only or notes.get("full_precision_matrix_mult")),
                )
                tensors[key] = data.view(torch.uint8)
            elif scale is not None and scale.float().ne(1).any():
                tensors[key] = data * scale
    return tensors, formats


def _kind(stored: Stored, key: str, data: Tensor, scale: Tensor | None, notes: Any) -> torch.dtype | None:
    if notes.get("convrot") or (notes.get("params") or {}).get("convrot"):
        raise _unread(stored, "convrot")
    if notes and notes.get("format") not in _FORMATS:
        raise _unread(stored, notes.get("format"))
    if data.itemsize > 1 and data.is_floating_point():
        return None
    kind = _FORMATS[notes["format"]] if notes and data.dtype == torch.uint8 else data.dtype
    if kind not in _FORMATS.values() or (kind == torch.int8 and scale is None):
        raise _unread(stored, f"{data.dtype} weights of an unknown kind (at {key!r})")
    if scale is not None and scale.numel() > 1 and tuple(scale.shape) not in ((len(data),), (len(data), 1)):
        raise _unread(stored, "scales for blocks of a weight")
    return kind


def _pop(tensors: dict[str, Tensor], layer: str, leaves: tuple[str, ...]) -> Tensor | None:
    found = [tensors.pop(key) for leaf in leaves if (key := f"{layer}.{leaf}") in tensors]
    return found[0] if found else None


def _parse(stored: Stored, text: str | bytes) -> Any:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The quantisation notes of {stored.name} are damaged; download it again."
        ) from error


def _unread(stored: Stored, what: object) -> UnsupportedError:
    return UnsupportedError(
        f"{stored.name} is quantised with {what}, which we do not read; "
        "use an fp8, scaled fp8, tensor-wise int8 or GGUF (Q2_K to Q8_0) file."
    )


def has_fp8_matmul(device: torch.device) -> bool:
    """torch emulates it on CPUs."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


class QuantisedLinear(nn.Module):
    """Dequantises its weight for each call. A file's bytes are kept as integers, which no cast touches."""

    scale_bits: Tensor | None

    def __init__(self, linear: nn.Linear, data: Tensor, stored_as: Format) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.format = stored_as
        self.fp8_matmul = False
        self.weight = nn.Parameter(data, requires_grad=False)
        self.bias = linear.bias
        scale = stored_as.scale
        self.register_buffer(
            "scale_bits", None if scale is None else scale.view(torch.int32), persistent=False
        )

    @property
    def scale(self) -> Tensor | None:
        return None if self.scale_bits is None else self.scale_bits.view(torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.scale
        is_whole_tiles = self.in_features % 16 == self.out_features % 16 == 0
        if not (self.fp8_matmul and self.format.allows_fp8_matmul and is_whole_tiles):
            return F.linear(x, self.format.dequantise(self.weight, x.dtype, scale), self.bias)
        # The input's scale is the file's, not taken from the data, so that it is the same on every rank.
        largest, one = torch.finfo(FP8).max, x.new_ones((), dtype=torch.float32)
        rows = (x.flatten(0, -2) / self.format.input_scale).clamp_(-largest, largest).to(FP8)
        scales = one * self.format.input_scale, one if scale is None else scale.view(())
        product = torch._scaled_mm(rows, self.weight.view(FP8).t(), *scales, out_dtype=x.dtype)
        return product.add_(self.bias).unflatten(0, x.shape[:-1])
