"""Decode a video file's frames as a player shows them, one at a time."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from PIL import Image, ImageSequence

from wan_sp.media.containers import open_container
from wan_sp.media.images import IMAGE_SUFFIXES, as_shown, is_image, open_image, reading_image
from wan_sp.sp_backend.errors import InputError

_ANIMATIONS = ("AVIF", "GIF", "PNG", "WEBP")
# Only containers that hold their own data, since a playlist would have FFmpeg open whatever it names.
# Those for sound are here so that they can be told from damaged files.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,mxf,nut,dv,ivf,yuv4mpegpipe,h264,hevc,wav,mp3,flac,aac"
)
_LOCAL_ONLY = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
_VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".flv", ".wmv", ".ogv", ".mxf", ".y4m"),
)
_GLANCE = {"formatprobesize": "8192", "probesize": "262144"}
"""In bytes. FFmpeg would otherwise search megabytes of each cached tensor that lies beside a clip."""
_DECODERS_OF_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop it.

# By their numbers in H.273.
_HDR = {16: "PQ", 18: "HLG"}
_MATRICES = {1: "bt709", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020", 10: "bt2020"}
_WIDE_GAMUTS = {  # Linear light in BT.2020 and in Display P3, to BT.709.
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
}
_GAMMA = 2.4

# By the signs of a display matrix's upper left corner.
_ROTATIONS: dict[tuple[int, ...], Image.Transpose | None] = {
    (1, 0, 0, 1): None,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class Shown(NamedTuple):
    """One decoded frame, and when it is on screen."""

    start: float
    duration: float
    """In seconds. A still image's is infinite."""
    image: Callable[[], Image.Image]
    """Upright, in RGBA. It is worked out only for the frames that are used."""
    pixel_aspect: float = 1.0


def decode(file: Path) -> Iterator[Shown]:
    if not file.is_file():
        raise InputError(f"{str(file)!r} does not exist, or is not a file; give the path of a local file.")
    with reading_image(file):
        if (stored := open_image(file)) is not None:
            with stored:
                yield from _decode_image(stored)
            return
    try:
        with open_container(file, container_options=_LOCAL_ONLY) as container:
            yield from _decode_video(container, file)
    except av.FFmpegError as error:
        raise unreadable(file) from error


def first_shown(file: Path) -> Shown:
    if (first := next(decode(file), None)) is None:
        raise unreadable(file)
    return first


def is_image_or_video(file: Path) -> bool:
    """Whether its suffix or its content says that a file is one. `decode` then reads it, or says why not."""
    if file.suffix.lower() in _VIDEO_SUFFIXES or is_image(file):
        return True
    if not file.is_file():
        return False
    try:
        with open_container(file, container_options=_LOCAL_ONLY | _GLANCE) as container:
            return _video_stream(container) is not None
    except av.FFmpegError:
        return False


def unreadable(file: Path) -> InputError:
    if file.suffix.lower() in IMAGE_SUFFIXES:
        return InputError(
            f"{str(file)!r} is damaged, or in a format that we do not read; give a PNG or JPEG."
        )
    return InputError(
        f"{str(file)!r} is damaged, or is not a video; give a whole mp4, mov, mkv or webm file."
    )


def _decode_image(stored: Image.Image) -> Iterator[Shown]:
    if stored.format not in _ANIMATIONS or not getattr(stored, "is_animated", False):
        yield Shown(0.0, float("inf"), as_shown(stored).copy)
        return
    start = 0.0
    for frame in ImageSequence.Iterator(stored):
        image = as_shown(frame)
        duration = (frame.info.get("duration") or 100) / 1000  # Browsers too take none for a tenth.
        yield Shown(start, duration, image.copy)
        start += duration


def _video_stream(container: Any) -> Any:
    """Return the first video stream that is not cover art, or None."""
    cover = av.stream.Disposition.attached_pic
    return next((x for x in container.streams.video if not x.disposition & cover), None)


def _decode_video(container: Any, file: Path) -> Iterator[Shown]:
    if (stream := _video_stream(container)) is None:
        raise InputError(f"{str(file)!r} holds no video, only sound or other data; give a video file.")
    if (decoder := stream.codec_context) is None:
        raise unreadable(file)
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in _DECODERS_OF_ALPHA:
        decoder = av.CodecContext.create(_DECODERS_OF_ALPHA[decoder.name], "r")
    aspect = float(stream.sample_aspect_ratio or 1)
    # A filter graph, and a frame whose side data was read, are freed only by the garbage collector.
    # One of each for every frame would pile up gigabytes.
    converter = lru_cache(1)(_converter)
    start = end = 0.0
    for index, frame in enumerate(x for packet in container.demux(stream) for x in decoder.decode(packet)):
        if index == 0 and (signs := _display_signs(frame)) not in _ROTATIONS:
            raise InputError(f"{str(file)!r} is shown at a slant; export it again, upright.")
        if frame.is_corrupt:
            raise unreadable(file)
        if hdr := _HDR.get(getattr(frame, "color_trc", decoder.color_trc)):
            raise InputError(
                f"{str(file)!r} is HDR video ({hdr}), which Wan does not take; export it as SDR."
            )
        stamp = frame.dts if container.format.name == "avi" else frame.pts  # AVI stores no times of showing.
        time = end if stamp is None else float(stamp * stream.time_base)
        start = time if time > start or index == 0 else end  # The clock restarts where files were joined.
        duration = float(getattr(frame, "duration", 0) * stream.time_base or 1 / (stream.guessed_rate or 25))
        end = start + duration
        graph = converter(frame.width, frame.height, frame.format.name, frame.colorspace)
        primaries = getattr(frame, "color_primaries", decoder.color_primaries)
        image = partial(_as_image, frame, graph, primaries, _ROTATIONS[signs])
        yield Shown(start, duration, image, aspect if signs[0] else 1 / aspect)


def _display_signs(frame: Any) -> tuple[int, ...]:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return (1, 0, 0, 1)
    return tuple(np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist())


def _converter(width: int, height: int, pixels: Any, colorspace: int) -> av.filter.Graph:
    """Build the filter graph that converts frames to RGBA.

    `VideoFrame.reformat` is not used, as its handling of range and matrix depends on PyAV's version.
    """
    is_hd = width >= 1280 or height > 576  # How players guess, where the file does not say.
    matrix = _MATRICES.get(colorspace, "bt709" if is_hd else "bt601")
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=width, height=height, format=pixels, time_base=Fraction(1)),
        graph.add("scale", f"in_color_matrix={matrix}:flags=bicubic+accurate_rnd+full_chroma_int"),
        graph.add("format", "rgba"),
        graph.add("buffersink"),
    ).configure()
    return graph


def _as_image(frame: Any, graph: Any, primaries: int, rotation: Image.Transpose | None) -> Image.Image:
    graph.push(frame)
    pixels = graph.pull().to_ndarray().copy()
    if primaries in _WIDE_GAMUTS:
        light = (pixels[..., :3] / np.float32(255)) ** _GAMMA @ np.array(_WIDE_GAMUTS[primaries], "f").T
        pixels[..., :3] = (light.clip(0, 1) ** (1 / _GAMMA) * 255).round()
    image = Image.fromarray(pixels)
    return image if rotation is None else image.transpose(rotation)
