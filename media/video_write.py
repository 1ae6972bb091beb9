"""Write the output video as an H.264 mp4, atomically."""

from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace

from wan_sp.sp_backend.atomic import atomic_write, check_atomic_write
from wan_sp.sp_backend.errors import InputError, WanSPError

_X264_OPTIONS = {"crf": "16", "x264-params": "cpu-independent=1"}
"""Without the second, the same frames give a different file each time, at some sizes on CPUs with AVX-512."""
_BT709 = 1  # Its number in H.264, as matrix, primaries and transfer alike.


def check_writable(file: Path, role: str = "output", kind: str = "an mp4", suffix: str = ".mp4") -> None:
    """Raise `InputError` if `file` cannot be written, so that this shows before the video is made."""
    try:
        if file.is_dir():
            raise InputError(f"The {role} {str(file)!r} is a folder; name a file, such as out{suffix}.")
        if file.suffix.lower() != suffix:
            raise InputError(f"The {role} {str(file)!r} would be {kind} file; end its name with {suffix}.")
        if file.exists():
            file.open("r+b").close()
        check_atomic_write(file)
    except OSError as error:
        raise InputError(
            f"The {role} {str(file)!r} cannot be written ({error.strerror}); "
            "choose a folder that exists and that you may write to."
        ) from error


def write_video(file: Path, frames: Iterable[np.ndarray], fps: int, comment: str = "") -> None:
    """Write 8-bit RGB frames to H.264 as they come. `file` changes only once the video is whole."""
    try:
        with (
            atomic_write(file) as draft,
            # Without the prefix, FFmpeg may read a name with a colon as a protocol.
            av.open(f"file:{draft}", "w", format="mp4", options={"movflags": "+faststart"}) as container,
        ):
            if comment:
                container.metadata["comment"] = comment
            stream = container.add_stream("libx264", fps, dict(_X264_OPTIONS))
            codec = stream.codec_context
            codec.pix_fmt = "yuv420p"  # The only one that every player takes.
            codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
            for index, pixels in enumerate(frames):
                if index == 0:
                    codec.height, codec.width = pixels.shape[:2]
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                container.mux(
                    stream.encode(frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709))
                )
            container.mux(stream.encode())
    except (OSError, av.FFmpegError) as error:
        raise WanSPError(
            f"The video {file.name!r} could not be written ({error.strerror}); "
            "check that the disk has room, or choose another output."
        ) from error
