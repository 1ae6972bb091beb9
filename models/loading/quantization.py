"""Read how a file's weights are quantized, from its scale tensors and its metadata."""

import math
from typing import Any

import torch
from torch import Tensor

from wan_sp.models.layers.formats import GGUF, MXFP8, NVFP4, Format, Int8, Scales
from wan_sp.ops import kitchen
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.weights.files import MappedStateDict
from wan_sp.weights.headers import json_object
from wan_sp.weights.torch_files import unreadable_quantization

_PLAIN = {"float8_e4m3fn": FP8, "float8_e5m2": torch.float8_e5m2, "int8_tensorwise": torch.int8}
_BY_BLOCK = ("mxfp8", "nvfp4")
_SCALES, _INPUT_SCALES = ("weight_scale", "scale_weight"), ("input_scale", "scale_input")
_MARK, _NOTE = "scaled_fp8", ".comfy_quant"
_CONVROT_SIZES = (4, 16, 64, 256, 1024, 4096)


def split_formats(stored: MappedStateDict, prefix: str = "") -> tuple[dict[str, Tensor], dict[str, Format]]:
    """Return the tensors without their scales and markers, and the format of each that is quantized.

    Tensors whose keys lack `prefix` are another model's, and are left as they are.
    """
    tensors, formats = dict(stored.tensors), dict[str, Format]()
    marks = [tensors.pop(key) for key in (prefix + _MARK, _MARK) if key in tensors]
    exact_only = any(mark.numel() == 2 for mark in marks)  # ComfyUI's way to say: no fp8 matmul.
    described = stored.json_metadata("_quantization_metadata", "layers")
    for key, data in stored.tensors.items():
        layer, _, leaf = key.rpartition(".")
        if not key.startswith(prefix):
            continue
        if key in stored.ggml_types:
            ggml_type, shape = stored.ggml_types[key]
            if not GGUF.reads(ggml_type):
                raise _unread(stored, ggml_type.name)
            formats[key] = GGUF(ggml_type, original_shape=shape)
        elif leaf == "weight" and data.ndim:
            notes = described.get(layer) or described.get(layer.removeprefix("model.diffusion_model."), {})
            notes = _checked_notes(stored, layer, tensors.pop(layer + _NOTE, notes))
            marked = _Layer(stored, tensors, layer, notes)
            if stored_as := marked.format(not (exact_only or notes.get("full_precision_matrix_mult"))):
                tensors[key], formats[key] = data.view(torch.uint8), stored_as
            elif marked.scale is not None and marked.scale.float().ne(1).any():
                tensors[key] = data * (marked.weight_scale() if marked.scale.ndim else marked.scale)
    return tensors, formats


def named_formats(stored: MappedStateDict) -> set[str]:
    """Return the formats that a file's quantization notes name, in its header or beside its layers."""
    notes = {key.removesuffix(_NOTE): x for key, x in stored.tensors.items() if key.endswith(_NOTE)}
    notes |= stored.json_metadata("_quantization_metadata", "layers")
    return {str(_checked_notes(stored, layer, x).get("format")) for layer, x in notes.items()}


class _Layer:
    """One layer of a file. Its scales are taken out of `tensors`."""

    def __init__(
        self, stored: MappedStateDict, tensors: dict[str, Tensor], name: str, notes: dict[str, Any]
    ) -> None:
        self._stored, self._tensors, self._name = stored, tensors, name
        self._notes = {**params, **notes} if isinstance(params := notes.get("params"), dict) else notes
        self._data = tensors[f"{name}.weight"]
        self.scale = self._pop(*_SCALES)
        input_scale = self._pop(*_INPUT_SCALES)
        if input_scale is not None and input_scale.numel() != 1:
            raise _unread(stored, f"several scales for one input (at {name!r})")
        self._input_scale = _in_fp32(input_scale, ())

    def weight_scale(self) -> Tensor:
        """Return the scale for the tensor or for each row, shaped to multiply the weight."""
        assert self.scale is not None
        rows = len(self._data)
        if self.scale.numel() != 1 and tuple(self.scale.shape) not in ((rows,), (rows, 1)):
            raise _unread(self._stored, "scales for blocks of a weight")
        return self.scale.float().reshape(-1, *[1] * (self._data.ndim - 1)).clone()

    def format(self, allows_matmul: bool) -> Format | None:
        """Return the layer's format, or None if its weight is not quantized."""
        data, scale, named = self._data, self.scale, self._notes.get("format")
        if self._notes and named not in (*_PLAIN, *_BY_BLOCK):
            raise _unread(self._stored, named)
        if named in _BY_BLOCK:
            return self._by_block(named, allows_matmul)
        if data.itemsize > 1 and data.is_floating_point():
            return None
        kind = _PLAIN[named] if named and data.dtype == torch.uint8 else data.dtype
        if kind not in _PLAIN.values() or (kind == torch.int8 and scale is None):
            raise _unread(self._stored, f"{data.dtype} weights of an unknown kind (at {self._name!r})")
        is_by_row = scale is not None and scale.numel() > 1
        scale = None if scale is None else self.weight_scale()
        if kind == torch.int8:
            return Int8(kind, Scales(scale), allows_matmul, self._convrot_size())
        if self._notes.get("convrot"):
            raise _unread(self._stored, f"convrot on {kind}")
        allows_matmul = allows_matmul and kind == FP8 and not is_by_row
        return Format(kind, Scales(scale, input=self._input_scale), allows_matmul)

    def _convrot_size(self) -> int:
        if not self._notes.get("convrot"):
            return 0
        self._need_kitchen("convrot")
        size = self._notes.get("convrot_groupsize", 256)
        if size not in _CONVROT_SIZES or self._data.ndim != 2 or self._data.shape[1] % size:
            raise self._misfit("convrot")
        return int(size)

    def _by_block(self, named: str, allows_matmul: bool) -> Format:
        self._need_kitchen(named)
        data, blocks, is_fp4 = self._data, self.scale, named == "nvfp4"
        bytes_in_block, dtypes = (8, [torch.uint8]) if is_fp4 else (32, [torch.uint8, FP8])
        if data.ndim != 2 or data.shape[1] % bytes_in_block or data.dtype not in dtypes:
            raise self._misfit(named)
        # cuBLAS takes the scales in tiles of 128 x 4.
        shape = 128 * math.ceil(len(data) / 128), 4 * math.ceil(data.shape[1] / bytes_in_block / 4)
        if blocks is None or blocks.itemsize != 1 or blocks.numel() != math.prod(shape):
            raise self._misfit(named)
        blocks = blocks.view(torch.uint8).view(shape)
        if not is_fp4:
            return MXFP8(FP8, Scales(blocks=blocks), allows_matmul)
        whole, smoothing = self._pop("weight_scale_2"), self._pop("pre_quant_scale")
        smoothing_fits = smoothing is None or smoothing.numel() == 2 * data.shape[1]
        if whole is None or whole.numel() != 1 or not smoothing_fits:
            raise self._misfit(named)
        scales = Scales(_in_fp32(whole, (1, 1)), blocks, self._input_scale, _in_fp32(smoothing, (-1,)))
        return NVFP4(torch.uint8, scales, allows_matmul)

    def _pop(self, *leaves: str) -> Tensor | None:
        found = [
            self._tensors.pop(key) for leaf in leaves if (key := f"{self._name}.{leaf}") in self._tensors
        ]
        return found[0] if found else None

    def _need_kitchen(self, what: str) -> None:
        if not kitchen.is_installed():
            raise UnsupportedError(
                f"{self._stored.name} is quantized with {what}, which needs comfy-kitchen; "
                "run `pip install comfy-kitchen`."
            )

    def _misfit(self, what: str) -> InputError:
        return InputError(
            f"{self._stored.name} says that {self._name!r} is quantized with {what}, but its weight or "
            "scales do not fit that; download it again, or use an fp8 file."
        )


def _in_fp32(scale: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Copy a scale to fp32, so that it does not keep the file mapped."""
    return None if scale is None else scale.float().reshape(shape).clone()


def _checked_notes(stored: MappedStateDict, layer: str, notes: object) -> dict[str, Any]:
    """Return how a layer is quantized, from an object in the header or from a tensor of JSON text."""
    try:
        if isinstance(notes, Tensor):
            return json_object(notes.flatten().contiguous().view(torch.uint8).numpy().tobytes())
        if not isinstance(notes, dict):
            raise ValueError("not a JSON object")
    except ValueError as error:
        raise InputError(
            f"The quantization notes of {layer!r} in {stored.name} are damaged ({error}); download it again."
        ) from error
    return notes


def _unread(stored: MappedStateDict, what: object) -> UnsupportedError:
    return unreadable_quantization(stored.name, what)
