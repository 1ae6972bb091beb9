"""A data set's clips and their captions, from a folder or a table."""

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from wan_sp.sp_backend.errors import InputError
from wan_sp.training.data import tables
from wan_sp.training.data.text import folded, locate, read_text

_VIDEOS = ".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .ts .mts .m2ts .flv .wmv .ogv .mxf .y4m .gif"
_MEDIA = {*_VIDEOS.split(), ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"}


class Clip(NamedTuple):
    file: Path
    captions: dict[int, str]
    """Keyed by the frame at which each starts."""


def list_clips(data: Path, ours: Collection[Path] = ()) -> tuple[list[Clip], list[str]]:
    """Return the valid clips, and the problems with the rest. The folders in `ours` are skipped."""
    problems: list[str] = []
    if data.is_dir():
        clips = list(_in_folder(data, {each.resolve() for each in ours}, problems))
    elif not data.exists():
        raise InputError(f"The data set {str(data)!r} does not exist; paths start from the config's folder.")
    elif data.suffix.lower() in tables.SUFFIXES:
        clips = list(_in_table(data, problems))
    else:
        raise InputError(
            f"The data set {str(data)!r} is not a folder, .csv or .jsonl; save it as one of those."
        )
    if not (clips or problems):
        raise InputError(f"The data set {str(data)!r} has no clips; add videos with captions.")
    return clips, problems


def _in_folder(data: Path, ours: set[Path], problems: list[str]) -> Iterator[Clip]:
    seen = set(ours)
    for root, folders, names in os.walk(
        data, followlinks=True, onerror=lambda error: problems.append(f"{error}.")
    ):
        seen.add(Path(root).resolve())
        folders[:] = sorted(x for x in folders if x[0] != "." and Path(root, x).resolve() not in seen)
        files = [Path(root, name) for name in sorted(names, key=lambda x: (folded(x), x)) if name[0] != "."]
        texts = defaultdict(list)
        for file in files:
            if file.suffix.lower() == ".txt":
                texts[folded(file.stem)].append(file)
        used = set()
        for file in (file for file in files if file.suffix.lower() in _MEDIA):
            found = texts[folded(file.stem)] or texts[folded(file.name)]
            found = [each for each in found if each.stem == file.stem] or found
            used |= set(found)
            try:
                caption = read_text(found[0]).strip() if len(found) == 1 else ""
            except InputError as error:
                problems.append(str(error))
                continue
            if caption:
                yield Clip(file, {0: caption})
            else:
                problems.append(
                    f"{str(file)!r} has no caption; write one in {file.stem + '.txt'!r} beside it."
                )
        for text in sorted({text for each in texts.values() for text in each} - used):
            warnings.warn(f"{str(text)!r} is not used, as no video or image has its name.", stacklevel=1)


def _in_table(table: Path, problems: list[str]) -> Iterator[Clip]:
    """Yield a table's clips.

    With a `from_frame` column, a video's rows are one clip; otherwise each row is.
    """
    timed: dict[Path, dict[int, str]] = defaultdict(dict)
    for row in tables.read_rows(table):
        where, file = f"Line {row.line} of {str(table)!r}", locate(row.video, table.parent)
        start = (row.from_frame or "0").replace(",", ".").removesuffix(".0")
        if not (row.video and row.caption):
            problems.append(
                f"{where} has no {'caption' if row.video else 'video'}; fill it in, or remove the row."
            )
        elif not (file and file.is_file()):
            problems.append(
                f"{where} names {row.video!r}, which is not there; paths start from the table's folder."
            )
        elif not start.isdecimal():
            problems.append(f"{where} has from_frame {row.from_frame!r}; give a whole number of frames.")
        elif int(start) in timed.get(file, ()):
            problems.append(f"{where} gives {row.video!r} a second caption from frame {start}; keep one.")
        elif row.from_frame is None:
            yield Clip(file, {0: row.caption})
        else:
            timed[file][int(start)] = row.caption
    for file, captions in timed.items():
        if 0 in captions:
            yield Clip(file, dict(sorted(captions.items())))
        else:
            problems.append(f"{str(file)!r} has no caption from frame 0 in {str(table)!r}; add that row.")
