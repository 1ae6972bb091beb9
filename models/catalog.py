"""The sizes of the published Wan models, and any Wan model's defaults, read from its configs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from diffusers import (
    AutoencoderKLWan,
    ModelMixin,
    UniPCMultistepScheduler,
    WanAnimateTransformer3DModel,
    WanTransformer3DModel,
    WanVACETransformer3DModel,
)

from wan_sp.models.limits import check_request, check_video
from wan_sp.models.loading.checkpoint import read_model
from wan_sp.models.loading.folders import components_in, read_index
from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.registry import TASKS, TRANSFORMERS
from wan_sp.models.video_size import check_sides, is_valid_length, nearest_length, nearest_side
from wan_sp.sp_backend.errors import InputError

_WIDTH_OF_14B = 5120
_IMAGES = ("no image", "a first frame (--image)", "a first and a last frame (--image and --last-image)")


class ModelSize(NamedTuple):
    """A published Wan transformer, and the video that it was made for."""

    config: Mapping[str, Any]
    """Where it differs from the defaults of `WanTransformer3DModel`."""
    width: int
    height: int
    frames: int
    spatial_stride: int = 8
    """The pixels along the side of one latent."""
    timestep_per_token: bool = False
    experts: int = 1

    @property
    def vae(self) -> Mapping[str, Any]:
        """The VAE's config, where it differs from the defaults of `AutoencoderKLWan`."""
        return _VAE_2_2 if self.spatial_stride == _VAE_2_2["scale_factor_spatial"] else {}


_VAE_2_2 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_VAE_2_2 |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_FIVE_B = {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48}

SIZES = {
    "1.3B": ModelSize({"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}, 832, 480, 81),
    "5B": ModelSize(
        {**_FIVE_B, "out_channels": 48}, 1280, 704, 121, spatial_stride=16, timestep_per_token=True
    ),
    "14B": ModelSize({}, 1280, 720, 81),
    "A14B": ModelSize({}, 1280, 720, 81, experts=2),
}


@dataclass(frozen=True)
class ModelDefaults:
    """The inputs that a model takes, and the size, length and steps that it was trained for."""

    model_cls: type[ModelMixin]
    experts: tuple[str, ...]
    transformer: dict[str, Any]
    """The config of the first expert."""
    size_multiple: int
    """Heights and widths are multiples of this."""
    height: int = 720
    width: int = 1280
    frames: int = 81
    fps: int = 16
    steps: int = 50
    guidance: float = 5.0
    images: tuple[int, ...] = (0,)
    """How many images a text- or image-to-video model may be given."""

    @classmethod
    def read(cls, model: str, files: Mapping[str, Path]) -> "ModelDefaults":
        """Read the configs of a folder or hub id. `files` replace parts of the model, and are checked."""
        index = read_index(model, files)
        present = components_in(index)
        experts = tuple(name for name in EXPERTS if name in present)
        model_classes = {name: TRANSFORMERS.get(index[name][1], WanTransformer3DModel) for name in experts}
        configs = {}
        for name, model_cls in {**model_classes, "vae": AutoencoderKLWan}.items():
            configs[name] = _config(model_cls, model, name, is_optional=name in files)
            if name in files:
                checkpoint = read_model(model_cls, files[name], configs[name])
                model_classes[name], configs[name] = checkpoint.model_cls, checkpoint.config
        if extra := files.keys() - configs.keys():
            raise InputError(
                f"This model has no {min(extra)} to replace; leave that out, or use an A14B model."
            )
        model_cls, transformer, vae = model_classes[experts[0]], configs[experts[0]], configs["vae"]
        if (other := model_classes[experts[-1]]) is not model_cls:
            raise InputError(
                f"One expert is for {TASKS[model_cls]} and the other for {TASKS[other]}; "
                "give --transformer and --transformer-2 of one kind."
            )
        size_multiple = (vae.get("scale_factor_spatial") or 8) * transformer["patch_size"][1]
        defaults = cls(model_cls, experts, transformer, size_multiple)
        if model_cls is WanAnimateTransformer3DModel:
            if "image_encoder" not in present:
                raise InputError(f"{model!r} has no image encoder for Animate; give an Animate --model.")
            return replace(defaults, frames=77, fps=30, steps=20, guidance=1.0)
        if index.get("expand_timesteps"):  # 2.2 5B
            if model_cls is not WanTransformer3DModel:
                raise InputError(
                    f"The VAE of a 5B model does not suit {TASKS[model_cls]}; give another --model."
                )
            return replace(defaults, height=704, frames=121, fps=24, images=(0, 1))

        is_large = transformer["num_attention_heads"] * transformer["attention_head_dim"] >= _WIDTH_OF_14B
        images: tuple[int, ...]
        if transformer.get("pos_embed_seq_len"):
            images = (2,)
        elif transformer.get("image_dim"):
            images = (1,)
            # 2.1 image-to-video comes for 480p and for 720p, and only the name and the shift differ.
            name = Path(model).resolve().name.lower()
            shift = _config(UniPCMultistepScheduler, model, "scheduler").get("flow_shift", 3.0)
            is_large = "720p" in name or ("480p" not in name and shift > 3.0)
        else:
            images = (0,) if transformer["in_channels"] == vae["z_dim"] else (1, 2)
        return replace(defaults if is_large else replace(defaults, height=480, width=832), images=images)

    def task(self, has_image: bool, has_video: bool) -> str:
        """Return the task's name in `custom_pipeline`. diffusers' video-to-video runs neither A14B nor 5B."""
        if self.model_cls is not WanTransformer3DModel:
            return "vace" if self.model_cls is WanVACETransformer3DModel else "animate"
        if has_video and self.images == (0,) and self.experts == ("transformer",):
            return "v2v"
        return "i2v" if has_image else "t2v"

    def check_limits(self, frames: int, height: int, width: int, steps: int, at_once: int = 0) -> None:
        """Refuse a request that is too large. `at_once` frames are denoised together, if not all."""
        request = {
            "num_frames": at_once or frames,
            "height": height,
            "width": width,
            "num_inference_steps": steps,
        }
        check_request(request, self.transformer, self.size_multiple // self.transformer["patch_size"][1])
        check_video(1, frames, height, width)

    def check_images(self, given: int) -> None:
        if given not in self.images:
            takes = " or ".join(_IMAGES[count] for count in self.images)
            raise InputError(f"This model takes {takes}, but got {given}; change that, or use another model.")

    def size(
        self, height: int | None, width: int | None, image: tuple[float, float] | None
    ) -> tuple[int, int]:
        """Return the height and width.

        A side that is not given keeps the model's area and the image's aspect.
        """
        check_sides(height, width, self.size_multiple)
        aspect = image[0] / image[1] if image else self.width / self.height
        if height is None:
            height = self._round(width / aspect if width else math.sqrt(self.height * self.width / aspect))
        return height, width or self._round(height * aspect)

    def length(self, frames: int | None, images: int) -> int:
        if frames is None:
            return self.frames
        if not is_valid_length(frames) or frames < images:
            raise InputError(
                f"This model cannot make {frames} frames, only one more than a multiple of 4; "
                f"try {max(5, nearest_length(frames))}."
            )
        return frames

    def _round(self, side: float) -> int:
        return nearest_side(side, self.size_multiple)


def _config(model_cls: Any, model: str, component: str, is_optional: bool = False) -> dict[str, Any]:
    try:
        return model_cls.load_config(model, subfolder=component)
    except OSError as error:
        if is_optional:
            return {}
        raise InputError(
            f"The config of the {component} of {model!r} cannot be read; download it again."
        ) from error
