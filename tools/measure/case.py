"""What is measured: the first blocks of a transformer, its VAE, and a video, with random values."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from diffusers import AutoencoderKLWan, ModelMixin, WanTransformer3DModel
from torch import Tensor

from wan_sp.models.catalog import SIZES
from wan_sp.models.limits import check_latents, check_video
from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.patching import stays_in_fp32
from wan_sp.models.video_size import check_sides, is_valid_length, latent_frames, nearest_length
from wan_sp.sp_backend.errors import InputError, suggest
from wan_sp.sp_backend.group import Group

BLOCKS = 4
"""The default number of blocks: enough to outweigh the other layers, and 2.8 GB of a 14B model."""
DECODED_FRAMES = 17
"""The most frames to decode. A decode goes a few at a time, so more would show the same."""

_CPU_VIDEO = {"width": 128, "height": 64, "frames": 5}
_GAIN = 3.0
"""Scales self-attention's queries and result.

Otherwise it is near a mean, and a mistake would hardly show.
"""


@dataclass(frozen=True)
class Case:
    name: str
    transformer: Mapping[str, Any]
    """Its config, with `num_layers` cut to those that are run."""
    vae: Mapping[str, Any]
    width: int
    height: int
    frames: int
    dtype: torch.dtype = torch.float32
    text_tokens: int = 512
    spatial_stride: int = 8
    timestep_per_token: bool = False
    all_blocks: int | None = None
    """How many blocks the real model has."""

    @classmethod
    def of(cls, model: str, device: torch.device, blocks: int | None = None, **video: int | None) -> "Case":
        """Build the case for a model's name.

        `video` is width, height and frames: by default its own, or tiny.
        """
        if not (size := SIZES.get(name := model.upper())):
            remedy = suggest(name, SIZES, f"use one of {', '.join(SIZES)}.")
            raise InputError(f"The model {model!r} is not known; {remedy}")
        is_cpu = device.type == "cpu"
        width, height, frames = (
            video.get(key) or (tiny if is_cpu else getattr(size, key)) for key, tiny in _CPU_VIDEO.items()
        )
        config = dict(skeleton(WanTransformer3DModel, size.config).config)
        config = {key: value for key, value in config.items() if not key.startswith("_")}
        all_blocks = config["num_layers"]
        if blocks and blocks > all_blocks:
            raise InputError(f"The {name} model has {all_blocks} blocks, not {blocks}; ask for fewer.")
        config["num_layers"] = blocks or min(BLOCKS, all_blocks)
        dtype = torch.float32 if is_cpu else torch.bfloat16
        layout: dict[str, Any] = {
            "spatial_stride": size.spatial_stride,
            "timestep_per_token": size.timestep_per_token,
        }
        case = cls(name, config, size.vae, width, height, frames, dtype, all_blocks=all_blocks, **layout)
        case._check()
        return case

    def _check(self) -> None:
        check_sides(self.height, self.width, self.spatial_stride * self.transformer["patch_size"][1])
        if not is_valid_length(self.frames):
            nearest = nearest_length(self.frames)
            raise InputError(f"{self.frames} frames are not one more than a multiple of 4; try {nearest}.")
        check_video(1, self.frames, self.height, self.width)
        check_latents(self.transformer, self.latents)

    @property
    def latents(self) -> tuple[int, int, int]:
        return (
            latent_frames(self.frames),
            self.height // self.spatial_stride,
            self.width // self.spatial_stride,
        )

    @property
    def tokens(self) -> int:
        return torch.Size(self.latents).numel() // torch.Size(self.transformer["patch_size"]).numel()

    @property
    def decoded_frames(self) -> int:
        return min(self.frames, DECODED_FRAMES)

    def passes(self, device: torch.device) -> list[dict[str, Any]]:
        """Return the arguments of the guided pass and of the unguided one."""
        config, generator = self.transformer, torch.Generator().manual_seed(0)
        latents = torch.randn(1, config["in_channels"], *self.latents, generator=generator)
        prompts = torch.randn(2, 1, self.text_tokens, config["text_dim"], generator=generator)
        timestep = torch.full((1, self.tokens) if self.timestep_per_token else (1,), 500.0, device=device)
        shared = {"hidden_states": latents.to(device, self.dtype), "timestep": timestep, "return_dict": False}
        return [{**shared, "encoder_hidden_states": prompt} for prompt in prompts.to(device, self.dtype)]

    def clip(self, vae: AutoencoderKLWan) -> Tensor:
        """Return latents to decode."""
        shape = (1, vae.config.z_dim, latent_frames(self.decoded_frames), *self.latents[1:])
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(vae.device)


def random_model(
    model_cls: type[ModelMixin], config: Mapping[str, Any], dtype: torch.dtype, group: Group
) -> ModelMixin:
    """Build a model with random weights on the device, in diffusers' dtypes. Every rank must call this.

    The leader draws the weights for all, since one seed gives other numbers on another kind of GPU.
    """
    model, weights = skeleton(model_cls, config), {}
    generator = torch.Generator(group.device).manual_seed(0)
    for name, parameter in model.named_parameters():
        is_fp32 = stays_in_fp32(model, name)
        x = torch.empty(parameter.shape, dtype=torch.float32 if is_fp32 else dtype, device=group.device)
        gain = _GAIN if "attn1.norm_q" in name or "attn1.to_out" in name else 1.0
        if "norm" in name or name.endswith(("gamma", "bias")):
            x.fill_(0.0 if name.endswith("bias") else gain)
        else:
            if group.is_leader:
                bound = gain * (3 / x[0].numel()) ** 0.5  # At 1, a layer keeps its input's variance.
                x.uniform_(-bound, bound, generator=generator)
            group.start_broadcast(x.view(-1), 0).wait()
        weights[name] = x
    model.load_state_dict(weights, assign=True)
    return model.to(group.device).eval().requires_grad_(False)


@cache
def noise(*shape: int) -> Tensor:
    """Return seeded noise. It is cached, so that making it is not timed."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
