"""A data set's clips and their captions, from a folder, a table or a pair of lists."""

import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from wan_sp.media.video_decode import is_image_or_video
from wan_sp.sp_backend.errors import InputError
from wan_sp.training.data import lists, tables
from wan_sp.training.data.text import folded, locate, names_by_folded, read_text

_METADATA = ("metadata.csv", "metadata.jsonl")


class Clip(NamedTuple):
    file: Path
    captions: dict[int, str]
    """Keyed by the frame at which each starts."""


def list_clips(data: Path, ours: Collection[Path] = ()) -> tuple[list[Clip], list[str]]:
    """Return the valid clips, and the problems with the rest. The folders in `ours` are skipped."""
    problems: list[str] = []
    if data.is_dir():
        clips = _in_folder(data, {each.resolve() for each in ours}, problems)
    elif not data.exists():
        raise InputError(f"The data set {str(data)!r} does not exist; paths start from the config's folder.")
    elif data.suffix.lower() in tables.SUFFIXES:
        clips = list(_in_rows(*_read_listing(data), problems))
    else:
        raise InputError(
            f"The data set {str(data)!r} is not a folder, .csv or .jsonl; save it as one of those."
        )
    if not (clips or problems):
        raise InputError(f"The data set {str(data)!r} has no clips; add videos with captions.")
    return clips, problems


def _in_folder(data: Path, ours: set[Path], problems: list[str]) -> list[Clip]:
    """Return a folder's clips: by the caption files beside them, or by its listing if none has one."""
    found = _walk(data, ours)
    listings = _named(data, _METADATA) + (
        _named(data, lists.OF_CLIPS) if _named(data, lists.OF_CAPTIONS) else []
    )
    if listings and found.used_texts and found.problems:
        problems.append(
            f"Some clips have caption files; to use {str(listings[0])!r} instead, give it as data."
        )
    if not listings or found.used_texts:
        for text in found.spare_texts:
            warnings.warn(f"{str(text)!r} is not used, as no video or image has its name.", stacklevel=1)
        for table in () if found.problems else _named(data, _METADATA):
            warnings.warn(
                f"{str(table)!r} is not used, as every clip has a caption file; to use it, give it as data.",
                stacklevel=1,
            )
        problems += found.problems
        return found.clips
    if len(listings) > 1:
        both = " and ".join(repr(x.name) for x in listings)
        raise InputError(f"{str(data)!r} has {both}; give the one to use as data.")
    clips = list(_in_rows(*_read_listing(listings[0]), problems))
    listed = {clip.file.resolve() for clip in clips}
    if not problems and (unlisted := [x for x in found.media if x.resolve() not in listed]):
        warnings.warn(
            f"{str(listings[0])!r} leaves out {len(unlisted)} of the folder's videos and images, such as "
            f"{unlisted[0].name!r}; they are skipped.",
            stacklevel=1,
        )
    return clips


def _named(folder: Path, names: Collection[str]) -> list[Path]:
    try:
        return sorted(x for x in folder.iterdir() if folded(x.name) in names and x.is_file())
    except OSError as error:
        raise InputError(f"{str(folder)!r} cannot be read ({error.strerror}); check the folder.") from error


def _read_listing(file: Path) -> tuple[list[tables.CaptionRow], Path]:
    """Read a table, or either of a pair of lists. Return the rows, and the file that has their paths."""
    is_of_clips = folded(file.name) in lists.OF_CLIPS
    if is_of_clips or folded(file.name) in lists.OF_CAPTIONS:
        others = _named(file.parent, lists.OF_CAPTIONS if is_of_clips else lists.OF_CLIPS)
        if others and not tables.has_header(file):
            if len(others) > 1:
                both = " and ".join(repr(x.name) for x in others)
                raise InputError(f"{str(file)!r} has {both} beside it; keep the one that goes with it.")
            of_clips, of_captions = (file, others[0]) if is_of_clips else (others[0], file)
            return lists.read_rows(of_clips, of_captions), of_clips
    return tables.read_rows(file), file


class _Walk(NamedTuple):
    """What is in a folder and its subfolders."""

    media: list[Path]
    clips: list[Clip]
    """The media that have a caption file."""
    problems: list[str]
    spare_texts: list[Path]
    used_texts: list[Path]


def _walk(data: Path, ours: set[Path]) -> _Walk:
    problems: list[str] = []
    walk = _Walk([], [], problems, [], [])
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
        for file in (x for x in files if x.suffix.lower() != ".txt" and is_image_or_video(x)):
            walk.media.append(file)
            found = texts[folded(file.stem)] or texts[folded(file.name)]
            found = [each for each in found if each.stem == file.stem] or found
            used |= set(found)
            try:
                caption = read_text(found[0]).strip() if len(found) == 1 else ""
            except InputError as error:
                problems.append(str(error))
                continue
            if caption:
                walk.clips.append(Clip(file, {0: caption}))
            else:
                problems.append(
                    f"{str(file)!r} has no caption; write one in {file.stem + '.txt'!r} beside it."
                )
        walk.used_texts.extend(used)
        walk.spare_texts.extend(sorted({text for each in texts.values() for text in each} - used))
    return walk


def _in_rows(rows: Iterable[tables.CaptionRow], table: Path, problems: list[str]) -> Iterator[Clip]:
    """Yield a table's clips.

    With a `from_frame` column, a video's rows are one clip; otherwise each row is.
    """
    timed: dict[Path, dict[int, str]] = defaultdict(dict)
    names_in = functools.cache(names_by_folded)
    for row in rows:
        where, file = f"Line {row.line} of {str(table)!r}", locate(row.video, table.parent, names_in)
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
