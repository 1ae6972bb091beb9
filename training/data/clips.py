"""Read a clip's frames at the size and rate of a run."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from wan_sp.media.images import flatten
from wan_sp.media.video_decode import first_shown, unreadable
from wan_sp.media.video_read import read_frames
from wan_sp.models.video_size import video_frames, whole_latent_frames
from wan_sp.sp_backend.errors import InputError


class ClipSpec(NamedTuple):
    height: int
    width: int
    frames: int
    """The most frames to use. A shorter clip keeps its own length."""
    fps: int


class ClipInfo(NamedTuple):
    aspect: float
    """Its width over its height, as a viewer shows it."""
    frames: int
    """At the run's rate, counted to one beyond the most that are used."""


def read_clip(file: Path, clip_spec: ClipSpec) -> list[Image.Image]:
    """Read the first 4n + 1 frames of a clip, centre-cropped. An image is one frame."""
    frames = list(_frames(file, clip_spec))
    return frames[: video_frames(whole_latent_frames(len(frames)))]


def inspect_clip(file: Path, clip_spec: ClipSpec) -> ClipInfo:
    """Measure a clip. Every frame that will be used is decoded, so damage raises `InputError`."""
    first, frames = first_shown(file), 0
    try:
        for _ in _frames(file, clip_spec._replace(height=2, width=2, frames=clip_spec.frames + 1)):
            frames += 1
    except InputError:
        if frames < clip_spec.frames:
            raise
        frames += 1  # The damage is in the part that is cut off.
    if not frames:
        raise unreadable(file)
    image = first.image()
    return ClipInfo(image.width * first.pixel_aspect / image.height, frames)


def _frames(file: Path, clip_spec: ClipSpec) -> Iterator[Image.Image]:
    first = first_shown(file)
    aspect = clip_spec.width / clip_spec.height / first.pixel_aspect

    def cropped(image: Image.Image) -> Image.Image:
        width = max(1, min(image.width, round(image.height * aspect)))
        height = max(1, min(image.height, round(image.width / aspect)))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return flatten(image.crop((left, top, left + width, top + height)))

    most = 1 if math.isinf(first.duration) else clip_spec.frames
    return islice(read_frames(file, clip_spec.fps, (clip_spec.width, clip_spec.height), cropped), most)
