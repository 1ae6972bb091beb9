"""Text files and the paths in them, as any system's programs save them."""

import contextlib
import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import ftfy

from wan_sp.sp_backend.errors import InputError

_SHOWN = 20


def read_text(file: Path) -> str:
    """Read a UTF-8 or UTF-16 file, with plain line ends and no byte order mark.

    Any other encoding is refused. A caption is too short to tell GBK, Shift-JIS and Windows-1252 apart.
    """
    try:
        text, encoding = ftfy.guess_bytes(file.read_bytes())
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{str(file)!r} cannot be read ({cause}); check the path and the file.") from error
    if "\0" in text:
        raise InputError(f"{str(file)!r} is not plain text; save it as text in UTF-8.")
    if not encoding.startswith("utf"):
        raise InputError(
            f"{str(file)!r} is in a legacy encoding, such as GBK, Shift-JIS or Windows-1252, which could be "
            "misread; save it as UTF-8 (in Excel, as 'CSV UTF-8')."
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def folded(name: str) -> str:
    """Normalize a file name, so that names which Windows or macOS take for the same file are equal."""
    return unicodedata.normalize("NFC", name).casefold()


def names_by_folded(folder: Path) -> dict[str, list[str]]:
    """List a folder's names, keyed by their folded form."""
    names: dict[str, list[str]] = {}
    for entry in folder.iterdir():
        names.setdefault(folded(entry.name), []).append(entry.name)
    return names


def locate(
    written: str, folder: Path, names_in: Callable[[Path], dict[str, list[str]]] = names_by_folded
) -> Path | None:
    """Resolve a path written in a file in `folder`, as it stands or as Windows would.

    None if it is missing. For many paths, pass a cached `names_in`, so that each folder is listed once.
    """
    with contextlib.suppress(OSError):  # It may be too long for a path.
        if (path := as_path(written, folder)).exists():
            return path
        path = folder
        for part in as_path(written.replace("\\", "/"), Path()).parts:
            if path.is_dir() and not (path / part).exists():
                alike = names_in(path).get(folded(part), [])
                part = alike[0] if len(alike) == 1 else part
            path /= part
        if path.exists():
            return path
    return None


def as_path(written: str, folder: Path) -> Path:
    return folder / os.path.expanduser(written)  # noqa: PTH111 - pathlib refuses a file named ~a.mp4


def refuse_if_any(problems: Sequence[str]) -> None:
    """Raise one error that lists all the problems, so that one pass through the data set mends it."""
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        more = [f"And {len(problems) - _SHOWN} more."] * (len(problems) > _SHOWN)
        raise InputError(
            "\n  ".join([f"The data set has {len(problems)} faults:", *problems[:_SHOWN], *more])
        )
