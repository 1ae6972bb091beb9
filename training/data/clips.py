"""Read a clip's frames at the size and rate of a run."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from tqdm import tqdm

from wan_sp.media.images import flatten
from wan_sp.media.video_decode import decode, unreadable
from wan_sp.media.video_read import read_frames
from wan_sp.models.video_size import video_frames, whole_latent_frames
from wan_sp.sp_backend.errors import InputError


class ClipSpec(NamedTuple):
    height: int
    width: int
    frames: int
    """The most frames to use. A shorter clip keeps its own length."""
    fps: int


def read_clip(file: Path, clip_spec: ClipSpec) -> list[Image.Image]:
    """Read the first 4n + 1 frames of a clip, centre-cropped. An image is one frame."""
    frames = list(_frames(file, clip_spec))
    return frames[: video_frames(whole_latent_frames(len(frames)))]


def check_clips(files: Sequence[Path], clip_spec: ClipSpec, shows_progress: bool = True) -> list[str]:
    """Decode every frame that will be used, and return the problems found."""

    def problem(file: Path) -> str:
        try:
            for _ in _frames(file, clip_spec._replace(height=2, width=2)):
                pass
        except InputError as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(8) as threads:
        bar = {"desc": "Checking", "unit": "clip", "delay": 1.0, "disable": not shows_progress}
        return list(filter(None, tqdm(threads.map(problem, files), total=len(files), **bar)))


def _frames(file: Path, clip_spec: ClipSpec) -> Iterator[Image.Image]:
    if (first := next(decode(file), None)) is None:
        raise unreadable(file)
    aspect = clip_spec.width / clip_spec.height / first.pixel_aspect

    def cropped(image: Image.Image) -> Image.Image:
        width = max(1, min(image.width, round(image.height * aspect)))
        height = max(1, min(image.height, round(image.width / aspect)))
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return flatten(image.crop((left, top, left + width, top + height)))

    most = 1 if math.isinf(first.duration) else clip_spec.frames
    return islice(read_frames(file, clip_spec.fps, (clip_spec.width, clip_spec.height), cropped), most)
