"""A folder of videos: their names, and which of them an earlier run has finished.

A video is finished if its file is whole and has the same record. A file with any other is never replaced.
"""

import itertools
import os
import re
import secrets
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from wan_sp.cli import record, record_v1
from wan_sp.cli.outputs import MAX_COUNT, has_foreign_sidecar, numbered, scratch_beside
from wan_sp.cli.video import Video
from wan_sp.media.comments import is_whole, read_comment
from wan_sp.sp_backend.atomic import check_atomic_write
from wan_sp.sp_backend.errors import InputError

_NAME = re.compile(r"\d{4,}-seed(\d+)(-\d+)?\.(mp4|png)")
_SHOWN = 5
_MIN_DRAWN_SEED = 10**6
"""Only one random seed in 2,000 is smaller, but most that people type are."""


def file_name(line: int, seed: int, suffix: str) -> str:
    return f"{line:04d}-seed{seed}{suffix}"


def first_seed(folder: Path, count: int) -> int:
    """Return the seed that the videos in `folder` began with, so that a run resumes, or else a random one.

    Any video of the run tells it, even if the first has failed.
    """
    found = _named_as_videos(folder)
    if not found:
        return (1 + secrets.randbelow(2**31 // MAX_COUNT - 1)) * MAX_COUNT
    stored = next(filter(None, (_stored_in(file) for _, file in found)), {})
    if type(seed := stored.get("first_seed")) is int:
        return seed
    # Format 1 leaves only the names, and that a random seed is a multiple of `MAX_COUNT`.
    lowest, highest = found[0][0], found[-1][0]
    drawn = lowest - lowest % MAX_COUNT
    return drawn if drawn >= _MIN_DRAWN_SEED and highest < drawn + count else lowest


def unfinished(folder: Path, videos: Sequence[Video]) -> list[Video]:
    """Return the videos that `folder` lacks, and warn of other files that have taken their names."""
    missing, kept, renumbered = [], [], _numbered_with_comments(folder)
    for video in videos:
        _, is_finished, others = _place(video)
        elsewhere = renumbered.get((video.prompt, video.seed, video.file.suffix), ())
        if not (is_finished or any(_changes(file, video) == [] and is_whole(file) for file in elsewhere)):
            missing.append(video)
            kept += others[:1]
    if kept:
        more = f"; and {len(kept) - _SHOWN} more" if len(kept) > _SHOWN else ""
        warnings.warn(
            "These files are not what is asked for now, so they are kept, and the new ones get a number "
            f"after the seed: {'; '.join(kept[:_SHOWN])}{more}.",
            stacklevel=1,
        )
    return missing


def make_folder(folder: Path) -> None:
    """Make the folder, and check that it can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        check_atomic_write(folder / "new")
    except OSError as error:
        raise InputError(
            f"The folder {str(folder)!r} cannot be written to ({error.strerror}); choose another."
        ) from error


def add(video: Video, write: Callable[[Path], None]) -> Path:
    """Have `write` make a video aside, and return its place in the folder.

    The name is chosen last, since another run may be filling the same folder.
    """
    with scratch_beside(video.file) as draft:
        write(draft)
        file, is_finished, _ = _place(video)
        if is_finished:
            return file
        if sidecar := video.sidecar():  # First, so that no finished video lacks it.
            record.write_sidecar(file, sidecar)
        else:
            record.sidecar_of(file).unlink(missing_ok=True)
        return draft.replace(file)


def _place(video: Video) -> tuple[Path, bool, list[str]]:
    """Return the video's file, whether it is finished, and the other files that have the names before it."""
    others: list[str] = []
    for number in itertools.count(1):
        file = numbered(video.file, number)
        is_free = not os.path.lexists(file) or (file.is_file() and file.stat().st_size == 0)
        changed = [] if is_free else _changes(file, video)
        if changed != []:
            others.append(f"{file.name} ({f'another {changed[0]}' if changed else 'no record'})")
        elif not is_free and is_whole(file):
            return file, True, others
        elif has_foreign_sidecar(file):
            others.append(f"{record.sidecar_of(file).name} (no record)")
        else:
            break
    return file, False, others


def _changes(file: Path, video: Video) -> list[str] | None:
    """Return what a file was made with that `video` is not, or None if the file does not tell."""
    if (stored := _stored_in(file)) is None:
        return None
    if record_v1.is_v1(stored):
        return record_v1.differences(stored, video.record_v1)
    if "digest" not in stored:
        return record.differences(stored, video.record)
    sidecar = record.read_sidecar(file)
    if sidecar and sidecar.get("digest") == stored["digest"]:  # This is faster, and names what has changed.
        return record.differences(sidecar, video.record)
    return [] if stored["digest"] == video.digest else ["prompt or setting"]


def _numbered_with_comments(folder: Path) -> dict[tuple[str, int, str], list[Path]]:
    """Return the videos of format 1 by prompt, seed and suffix, if one was made of a `#` comment.

    Comments counted as prompts then, so the videos after one have other numbers than they would get now.
    """
    videos: dict[tuple[str, int, str], list[Path]] = {}
    for seed, file in _named_as_videos(folder):
        if (stored := _stored_in(file)) and record_v1.is_v1(stored):
            videos.setdefault((str(stored.get("prompt")), seed, file.suffix), []).append(file)
    return videos if any(prompt.startswith("#") for prompt, _, _ in videos) else {}


def _named_as_videos(folder: Path) -> list[tuple[int, Path]]:
    """Return the seed and the file of each video in a folder, by rising seed."""
    return sorted((int(name[1]), file) for file in folder.glob("*") if (name := _NAME.fullmatch(file.name)))


def _stored_in(file: Path) -> record.Record | None:
    return record.parse(read_comment(file))
