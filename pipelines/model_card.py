"""What a Wan model takes and was trained for, from its small config files alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel

from wan_sp.pipelines.checkpoints.models import read_model
from wan_sp.pipelines.folders import EXPERTS, components_in, read_index
from wan_sp.sp_backend.errors import InputError

_WIDTH_OF_14B = 5120
_PICTURES = ("no picture", "a first frame (--image)", "a first and a last frame (--image and --last-image)")


@dataclass(frozen=True)
class ModelCard:
    height: int
    width: int
    frames: int
    fps: int
    cell: int
    """Heights and widths are multiples of this."""
    pictures: tuple[int, ...]
    """How many pictures it may be given."""
    experts: tuple[str, ...]
    transformer: dict[str, Any]
    """The config of the first."""

    @classmethod
    def read(cls, model: str, files: Mapping[str, Path]) -> "ModelCard":
        """`files` replace parts of the model, and are checked."""
        index = read_index(model, files)
        experts = tuple(name for name in EXPERTS if name in components_in(index))
        configs = {}
        for name in (*experts, "vae"):
            kind = AutoencoderKLWan if name == "vae" else WanTransformer3DModel
            configs[name] = _config(kind, model, name, is_optional=name in files)
            if name in files:
                configs[name] = read_model(kind, files[name], configs[name]).config
        if extra := files.keys() - configs.keys():
            raise InputError(
                f"This model has no {min(extra)} to replace; leave that out, or use an A14B model."
            )
        transformer, vae = configs[experts[0]], configs["vae"]
        cell = (vae.get("scale_factor_spatial") or 8) * transformer["patch_size"][1]
        if index.get("expand_timesteps"):  # 2.2 5B
            return cls(704, 1280, 121, 24, cell, (0, 1), experts, transformer)

        is_large = transformer["num_attention_heads"] * transformer["attention_head_dim"] >= _WIDTH_OF_14B
        pictures: tuple[int, ...]
        if transformer.get("pos_embed_seq_len"):
            pictures = (2,)
        elif transformer.get("image_dim"):
            pictures = (1,)
            # 2.1 image-to-video comes for 480p and for 720p, and only the name and the shift differ.
            name = Path(model).resolve().name.lower()
            shift = _config(UniPCMultistepScheduler, model, "scheduler").get("flow_shift", 3.0)
            is_large = "720p" in name or ("480p" not in name and shift > 3.0)
        else:
            pictures = (0,) if transformer["in_channels"] == vae["z_dim"] else (1, 2)
        return cls(*((720, 1280) if is_large else (480, 832)), 81, 16, cell, pictures, experts, transformer)

    def check_pictures(self, given: int) -> None:
        if given not in self.pictures:
            takes = " or ".join(_PICTURES[count] for count in self.pictures)
            raise InputError(f"This model takes {takes}, but got {given}; change that, or use another model.")

    def size(self, height: int | None, width: int | None, picture: tuple[int, int] | None) -> tuple[int, int]:
        """Height and width. What is not given keeps the model's area, and the shape of the picture."""
        for name, side in (("height", height), ("width", width)):
            if side and side % self.cell:
                raise InputError(
                    f"The {name} {side} is not a multiple of {self.cell}; try {self._round(side)}."
                )
        aspect = picture[0] / picture[1] if picture else self.width / self.height
        if height is None:
            height = self._round(width / aspect if width else math.sqrt(self.height * self.width / aspect))
        return height, width or self._round(height * aspect)

    def length(self, frames: int | None, pictures: int) -> int:
        if frames is None:
            return self.frames
        if frames % 4 != 1 or frames < pictures:
            raise InputError(
                f"This model cannot make {frames} frames, only one more than a multiple of 4; "
                f"try {max(5, round((frames - 1) / 4) * 4 + 1)}."
            )
        return frames

    def _round(self, side: float) -> int:
        return max(1, round(side / self.cell)) * self.cell


def _config(kind: Any, model: str, component: str, is_optional: bool = False) -> dict[str, Any]:
    try:
        return kind.load_config(model, subfolder=component)
    except OSError as error:
        if is_optional:
            return {}
        raise InputError(
            f"The config of the {component} of {model!r} cannot be read; download it again."
        ) from error
