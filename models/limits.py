"""Limits on a request's size. They are well above what people make, and catch a mistyped digit."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from wan_sp.models.call_arguments import check_arguments
from wan_sp.models.video_size import whole_latent_frames
from wan_sp.sp_backend.errors import InputError

TOKENS = 2**21
"""Of one video in one forward: 3840x2160 at 250 frames."""
PIXELS = 2**34
"""Of all frames of one call: 1280x720 at 18,000 frames."""
SIDE = 16_384

_COUNTS = {"num_inference_steps": 10_000, "num_videos_per_prompt": 1024, "max_sequence_length": 4096}


def check_request(arguments: Mapping[str, Any], transformer: Any, spatial_stride: int) -> None:
    """Check that a pipeline's call is valid and within the limits, before anything is allocated."""
    given = check_arguments(arguments, smallest_side=spatial_stride * transformer["patch_size"][1])
    for name, most in _COUNTS.items():
        _check(name, given.get(name, 0), most, "lower it")
    prompts = arguments.get("prompt") or arguments.get("prompt_embeds")
    videos: Any = len(prompts) if isinstance(prompts, (list, Tensor)) else 1
    source = arguments.get("video")
    frames = given.get("num_frames") or given.get("segment_frame_length")
    size: list[Any] = [frames or (len(source) if isinstance(source, list) else 1)]
    size += [given.get(name, 1) for name in ("height", "width")]
    check_video(videos * given.get("num_videos_per_prompt", 1), *size)
    check_latents(
        transformer, (whole_latent_frames(size[0]), size[1] // spatial_stride, size[2] // spatial_stride)
    )


def check_video(videos: int, frames: int, height: int, width: int) -> None:
    _check("The height", height, SIDE, "ask for a smaller video")
    _check("The width", width, SIDE, "ask for a smaller video")
    _check(
        "The number of pixels", videos * frames * height * width, PIXELS, "ask for fewer or smaller frames"
    )


def check_latents(config: Any, size: Sequence[int]) -> None:
    """Check the frames, rows and columns of one video's latents against the limits."""
    frames, rows, columns = (whole // side for whole, side in zip(size, config["patch_size"], strict=True))
    _check("The number of tokens", frames * rows * columns, TOKENS, "ask for a shorter or smaller video")
    for name, count in (
        ("latent frames", frames),
        ("rows of patches", rows),
        ("columns of patches", columns),
    ):
        remedy = "the model has no positions beyond it, so ask for a shorter or smaller video"
        _check(f"The number of {name}", count, config.get("rope_max_seq_len", 1024), remedy)


def _check(what: str, value: Any, most: int, remedy: str) -> None:
    if value > most:
        raise InputError(f"{what} is {value:,}, above the limit of {most:,}; {remedy}.")
