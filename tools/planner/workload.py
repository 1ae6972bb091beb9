"""What is to be predicted: one forward of a transformer, and the whole video that it serves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from diffusers import AutoencoderKLWan, ModelMixin, WanAnimateTransformer3DModel, WanTransformer3DModel
from diffusers.quantizers.gguf.utils import dequantize_functions
from torch import Tensor

from wan_sp.models.catalog import SIZES, ModelDefaults
from wan_sp.models.layers.formats import GGUF, Format, Scales
from wan_sp.models.loading.checkpoint import Checkpoint, skeleton
from wan_sp.models.loading.folders import read_index
from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.video_size import latent_frames
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.errors import InputError, suggest
from wan_sp.weights.files import MappedStateDict

FORMATS: Mapping[str, torch.dtype | gguf.GGMLQuantizationType] = {
    "fp8": FP8,
    "int8": torch.int8,
    **{kind.name: kind for kind in sorted(dequantize_functions) if kind.name != "BF16"},
}
"""How quantized linear layers may be stored."""


class _TraceableGGUF(GGUF):
    """The same arithmetic without diffusers' tensor subclass, which cannot wrap a fake tensor."""

    def dequantize(self, data: Tensor, dtype: torch.dtype, scales: Scales) -> Tensor:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        blocks = dequantize_functions[self.kind](data.reshape(-1, size), values, size)
        return blocks.reshape(self.shape(data)).to(dtype)


@dataclass(frozen=True)
class ForwardWorkload:
    config: Mapping[str, Any]
    """Where it differs from the defaults of `model_cls`."""
    latents: tuple[int, int, int]
    """Frames, rows and columns."""
    dtype: torch.dtype = torch.bfloat16
    weights: str | None = None
    """One of `FORMATS`, if they are not in `dtype`."""
    timestep_per_token: bool = False
    text_tokens: int = 512
    model_cls: type[ModelMixin] = WanTransformer3DModel
    fp8_matmul: bool = False
    fp8_exchange: bool = False
    is_sage: bool = False
    """Whether attention runs on SageAttention's kernel."""
    lora_rank: int = 0
    """The summed ranks of the LoRAs, each of which is on every linear layer of the blocks."""
    in_comfyui: bool = False
    """Whether the ranks run ComfyUI's block, as under our node, or the lean block, as in scripts."""
    has_comfyui: bool = False
    """Whether this process has imported ComfyUI. If not, the lean block stands in for ComfyUI's."""

    def __post_init__(self) -> None:
        if self.fp8_matmul and self.weights != "fp8":
            raise InputError("--fp8-matmul is for fp8 weights; add --weights fp8, or leave it out.")

    @property
    def traces_comfyui(self) -> bool:
        """Whether ComfyUI's own model is traced. The lean blocks stand in for VACE's and Animate's."""
        return self.in_comfyui and self.has_comfyui and self.model_cls is WanTransformer3DModel

    @property
    def is_gguf(self) -> bool:
        return isinstance(FORMATS.get(self.weights or ""), gguf.GGMLQuantizationType)

    def checkpoint(self) -> Checkpoint:
        """Return a checkpoint of the model, on the meta device."""
        tensors, formats = {}, {}
        kind = FORMATS[self.weights] if self.weights else None
        for name, x in skeleton(self.model_cls, self.config).state_dict().items():
            shape, dtype = tuple(x.shape), self.dtype
            if isinstance(kind, torch.dtype) and x.ndim == 2:
                dtype, formats[name] = torch.uint8, Format(kind, allows_matmul=kind == FP8)
            elif isinstance(kind, gguf.GGMLQuantizationType) and x.ndim == 2 and shape[1] % gguf.QK_K == 0:
                shape, dtype = gguf.quant_shape_to_byte_shape(shape, kind), torch.uint8
                formats[name] = _TraceableGGUF(kind)
            tensors[name] = torch.empty(shape, dtype=dtype, device="meta")
        return Checkpoint(
            MappedStateDict(Path("traced")), self.model_cls, dict(self.config), tensors, formats
        )


@dataclass(frozen=True)
class VideoWorkload:
    forward: ForwardWorkload
    vae: Mapping[str, Any]
    """Its config."""
    width: int
    height: int
    frames: int
    steps: int
    is_guided: bool
    segments: int = 1
    """Animate makes a long video in several, each with all the steps."""
    experts: int = 1
    """The transformers that take turns, each for an equal share of the steps."""

    @classmethod
    def of(
        cls,
        model: str,
        *,
        width: int | None = None,
        height: int | None = None,
        frames: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        weights: str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        **how: Any,
    ) -> "VideoWorkload":
        """Build the default workload of a name in `SIZES`, a diffusers folder or a hub id.

        `how` are further fields of `ForwardWorkload`.
        """
        defaults, vae, timestep_per_token = _read(model)
        height, width = defaults.size(height, width, None)
        if defaults.model_cls is WanAnimateTransformer3DModel:
            # Segments share a frame, and begin with the character.
            frames, at_once = frames or defaults.frames, defaults.frames
            segments, length = max(1, math.ceil((frames - 1) / (at_once - 1))), latent_frames(at_once) + 1
        else:
            frames = at_once = defaults.length(frames, 0)
            segments, length = 1, latent_frames(frames)
        steps = steps or defaults.steps
        defaults.check_limits(frames, height, width, steps, at_once)
        spatial_stride = defaults.size_multiple // defaults.transformer["patch_size"][1]
        latents = (length, height // spatial_stride, width // spatial_stride)
        forward = ForwardWorkload(
            defaults.transformer,
            latents,
            dtype,
            _format(weights),
            timestep_per_token,
            model_cls=defaults.model_cls,
            **how,
        )
        is_guided = (defaults.guidance if guidance is None else guidance) > 1
        experts = min(len(defaults.experts), steps)
        return cls(forward, vae, width, height, frames, steps, is_guided, segments, experts)


def _read(model: str) -> tuple[ModelDefaults, Mapping[str, Any], bool]:
    """Return the model's defaults, its VAE's config, and whether each token has a timestep."""
    if "/" in model or Path(model).exists():
        defaults = ModelDefaults.read(model, {})
        vae = AutoencoderKLWan.load_config(model, subfolder="vae")
        return defaults, vae, bool(read_index(model, {}).get("expand_timesteps"))
    if not (size := SIZES.get(model.upper())):
        remedy = suggest(model.upper(), SIZES, f"use {', '.join(SIZES)}, a diffusers folder or a hub id.")
        raise InputError(f"The model {model!r} is not known; {remedy}")
    config = {"patch_size": (1, 2, 2), **size.config}
    experts = tuple(EXPERTS[: size.experts])
    defaults = ModelDefaults(
        WanTransformer3DModel, experts, config, 2 * size.spatial_stride, size.height, size.width, size.frames
    )
    return defaults, size.vae, size.timestep_per_token


def _format(name: str | None) -> str | None:
    """Return the key in `FORMATS` for a name. A GGUF mixture such as Q4_K_M counts as its main type."""
    known = {each.upper(): each for each in FORMATS}
    if name is None or name.upper() in ("BF16", "FP16"):
        return None
    if found := known.get(name.upper().removesuffix("_M").removesuffix("_S")):
        return found
    raise InputError(f"The weight format {name!r} is not known; use bf16, {', '.join(FORMATS)}.")
