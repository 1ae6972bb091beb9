"""Read input videos at the output's rate and size, decoding no more of a file than is used."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from pathlib import Path

from PIL import Image

from wan_sp.media.images import flatten
from wan_sp.media.video_decode import decode, first_shown
from wan_sp.sp_backend.errors import InputError

_ROUNDING = 0.002  # Containers round their times, most of them to a millisecond.


def video_shape(file: Path) -> tuple[float, float]:
    """Return the width and height at which the video is shown."""
    first = first_shown(file)
    if math.isinf(first.duration):
        raise InputError(f"{str(file)!r} is a still image; give a video in its place.")
    width, height = first.image().size
    return width * first.pixel_aspect, height


def read_frames(
    file: Path, fps: int, size: tuple[int, int], opaque: Callable[[Image.Image], Image.Image] = flatten
) -> Iterator[Image.Image]:
    """Yield the frame that is on screen at each tick of `fps`, resized. A still image repeats for ever."""
    ticks, origin = 0, None
    for shown, following in pairwise(chain(decode(file), [None])):
        assert shown is not None
        origin = shown.start if origin is None else origin
        end = (following.start if following else shown.start + shown.duration) - origin
        image = None
        while ticks / fps + min(_ROUNDING, shown.duration / 4) < end:
            image = image or opaque(shown.image()).resize(size, Image.Resampling.LANCZOS)
            yield image
            ticks += 1
