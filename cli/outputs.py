"""Check the `--output` of `generate`, which is an mp4, a PNG or a folder of either, and name new files."""

import contextlib
import itertools
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from wan_sp.cli.record import read_sidecar, sidecar_of
from wan_sp.media.video_write import check_writable
from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.tempdir import ScratchDir

DEFAULT_FILE, DEFAULT_FOLDER = Path("out.mp4"), Path("out")
MAX_COUNT = 10_000
INPUTS = ("image", "last_image", "video", "mask", "reference", "pose_video", "face_video")
_SUFFIXES = (".mp4", ".png")


def check_output(args: Namespace, videos: int) -> bool:
    """Check `--output` for this many videos, and return whether it is a folder. Fills in its default."""
    is_batch = bool(args.prompts or args.count)
    if is_batch and args.output is DEFAULT_FILE:
        args.output = DEFAULT_FOLDER
    output = free_name(DEFAULT_FILE) if args.output is DEFAULT_FILE else args.output
    suffix = output.suffix.lower()
    is_folder = os.path.isdir(output)  # noqa: PTH112 - pathlib raises if the name is too long
    if is_batch and (is_folder or suffix not in _SUFFIXES):
        if os.path.lexists(output) and not is_folder:
            raise InputError(f"The output {str(output)!r} is a file; name a folder for the videos.")
        return True
    if videos > 1:
        raise InputError(f"{videos} videos do not fit in {str(output)!r}; name a folder as the --output.")
    if suffix not in _SUFFIXES and not is_folder:
        raise InputError(
            f"The output {str(output)!r} is of no kind that can be written; "
            "end its name with .mp4, or with .png for one frame."
        )
    check_writable(output, suffix=suffix if suffix in _SUFFIXES else ".mp4")
    inputs = [file for name in INPUTS for file in input_files(args, name)]
    if output.exists() and any(os.path.exists(x) and output.samefile(x) for x in inputs):  # noqa: PTH110
        raise InputError(f"The output {str(output)!r} is also an input, and would be lost; choose another.")
    if not args.embed_settings:
        check_sidecar(output)
    return False


def check_sidecar(video: Path) -> None:
    """Raise `InputError` if a video's record cannot be written beside it."""
    check_writable(sidecar_of(video), "record", "a JSON", ".json")
    if has_foreign_sidecar(video):
        raise InputError(
            f"{str(sidecar_of(video))!r} is where the video's record goes, and would be lost; "
            "move it, or choose another output."
        )


def has_foreign_sidecar(video: Path) -> bool:
    """Whether something that is no record of ours has the name of this video's."""
    return os.path.lexists(sidecar_of(video)) and read_sidecar(video) is None


def input_files(args: Namespace, name: str) -> list[Path]:
    """Return the files that were given to one of the flags in `INPUTS`."""
    given = getattr(args, name) or []
    return given if isinstance(given, list) else [given]


def check_picture(args: Namespace, is_folder: bool) -> bool:
    """Return whether the output is PNG, and check the flags for that. Fills in `args.frames` if so."""
    if not (args.frames == 1 if is_folder else args.output.suffix.lower() == ".png"):
        return False
    if args.frames not in (None, 1):
        raise InputError(f"A PNG holds one frame, not {args.frames}; leave --frames out, or write an .mp4.")
    if args.fps:
        raise InputError("One frame is written as a PNG, which has no rate; leave --fps out.")
    args.frames = 1
    return True


def numbered(file: Path, number: int) -> Path:
    """Return `out.mp4` for 1, `out-2.mp4` for 2, and so on."""
    return file if number == 1 else file.with_stem(f"{file.stem}-{number}")


def trace_of(file: Path) -> Path:
    return file.with_suffix(".trace.json")


def free_name(file: Path) -> Path:
    """Return the first of `out.mp4`, `out-2.mp4` and so on that has no file, record or trace yet."""
    names = (numbered(file, number) for number in itertools.count(1))
    return next(x for x in names if not any(map(os.path.lexists, (x, sidecar_of(x), trace_of(x)))))


def write_single(file: Path, write: Callable[[Path], None], *, replace: bool) -> Path:
    """Have `write` make one video, and return where it is: at `file`, or without `replace` at a free name.

    That name is chosen last, since another run may be at work in the same folder.
    """
    if not replace:
        with scratch_beside(file) as draft:
            write(draft)
            return draft.replace(free_name(file))
    write(file)
    if read_sidecar(file):  # It describes the video that was replaced.
        with contextlib.suppress(OSError):  # Writing the new one will name the fault.
            sidecar_of(file).unlink()
    return file


@contextlib.contextmanager
def scratch_beside(file: Path) -> Iterator[Path]:
    """Yield a temporary path that has the name of `file`, and turn an `OSError` into one sentence."""
    try:
        with ScratchDir(file.parent) as scratch:
            yield scratch / file.name
    except OSError as error:
        raise WanSPError(
            f"The folder {str(file.parent)!r} cannot be written to ({error.strerror or error}); "
            "check that the disk has room."
        ) from error
