"""The latent cache's `index.json`: what is known of clips, so that each is hashed and decoded only once.

digests   by a hash of a clip's path: its size and dates, and the SHA-256 of its content
clips     by that SHA-256, the rate and the frames read: the clip's `ClipInfo`
adopted   by the name of an entry of format 1: the name that it stands for now

All of it can be worked out again, so an index that is missing, damaged or of another format counts as empty.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from wan_sp.sp_backend.atomic import atomic_write
from wan_sp.sp_backend.errors import InputError

FORMAT = 2
"""Of the cache as a whole."""

_TABLES = ("digests", "clips", "adopted")


class CacheIndex:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "index.json"
        self._tables = self._read()
        self.clips: dict[str, list[Any]] = self._tables["clips"]
        self.adopted: dict[str, str] = self._tables["adopted"]

    def digest_slot(self, file: Path) -> list[Any]:
        """Return a file's `[stamp, digest]`. The digest is empty, to be filled in, if the file is new here.

        The stamp is taken before the file is read, so a file that changes meanwhile is read again next time.
        """
        stamp = []
        with contextlib.suppress(OSError):  # Reading it will name the fault.
            status = file.stat()
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        digests, key = self._tables["digests"], hashlib.sha256(os.fsencode(file.absolute())).hexdigest()[:32]
        if key not in digests or digests[key][0] != stamp:
            digests[key] = [stamp, ""]
        return digests[key]

    def save(self) -> None:
        """Write what is new, and keep what other runs have added meanwhile."""
        stored = self._read()
        merged = {name: stored[name] | self._tables[name] for name in _TABLES}
        if merged != stored:
            with contextlib.suppress(OSError):  # A cache that cannot be written is refused by the run.
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(self._file) as draft:
                    draft.write_text(json.dumps({"format": FORMAT, **merged}))

    def _read(self) -> dict[str, dict[str, Any]]:
        empty: dict[str, dict[str, Any]] = {name: {} for name in _TABLES}
        try:
            stored = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            return empty
        if not (isinstance(stored, dict) and isinstance(stored.get("format"), int)):
            raise InputError(
                f"{str(self._file)!r} is not the index of a cache, and would be replaced; "
                "move it away, or choose another cache."
            )
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if stored["format"] == FORMAT:
                return {name: dict(stored[name]) for name in _TABLES}
        return empty
