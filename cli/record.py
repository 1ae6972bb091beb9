"""The record of how a video was made: JSON, with keys that are named after the flags.

It lies beside the video, in `NAME.mp4.json`, or with `--embed-settings` in the file's own comment.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import wan_sp
from wan_sp.sp_backend.atomic import atomic_write
from wan_sp.sp_backend.errors import WanSPError

Record = dict[str, Any]

_FORMAT = 2
_VERSION = "wan_sp"
_BOOKKEEPING = (_VERSION, "format", "digest", "first_seed")
"""Stored with a record, but no part of what made the video."""


def as_json(record: Record, indent: int | None = None) -> str:
    stored = {**record, "format": _FORMAT, _VERSION: wan_sp.__version__}
    text = json.dumps(stored, ensure_ascii=False, indent=indent)
    return text.encode(errors="backslashreplace").decode()  # A file's name may hold bytes that are no text.


def parse(text: str | bytes) -> Record | None:
    """Return what `as_json` of any release has stored, or None if the text is something else."""
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return stored if isinstance(stored, dict) and _VERSION in stored else None


def sidecar_of(video: Path) -> Path:
    return video.with_name(f"{video.name}.json")


def read_sidecar(video: Path) -> Record | None:
    """Return the record beside a video, or None if there is none."""
    try:
        return parse(sidecar_of(video).read_bytes())
    except OSError:
        return None


def write_sidecar(video: Path, record: Record) -> None:
    try:
        with atomic_write(sidecar_of(video)) as draft:
            draft.write_text(as_json(record, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise WanSPError(
            f"The record of {video.name!r} could not be written beside it ({error.strerror}); "
            "check that the disk has room."
        ) from error


def differences(stored: Record, record: Record) -> list[str]:
    """Return the keys in which two records differ."""
    old, new = _essence(stored), _essence(record)
    return [name for name in new | old if old.get(name) != new.get(name)]


def digest_of(record: Record) -> str:
    """Hash a record with scrypt, as passwords are, so that trying out likely prompts against it is slow."""
    text = json.dumps(_essence(record), sort_keys=True)
    return hashlib.scrypt(text.encode(), salt=b"wan-sp record", n=2**14, r=8, p=1, dklen=16).hex()


def _essence(record: Record) -> Record:
    """Return a record in a form that is equal for equal videos."""
    return {name: _plain(x) for name, x in record.items() if name not in _BOOKKEEPING}


def _plain(setting: Any) -> Any:
    """Drop the names of files that have a digest, so that renaming one changes nothing. 5.0 becomes 5."""
    if isinstance(setting, dict):
        return {key: _plain(x) for key, x in setting.items() if key != "name" or "digest" not in setting}
    if isinstance(setting, list):
        return list(map(_plain, setting))
    return int(setting) if isinstance(setting, float) and setting.is_integer() else setting
