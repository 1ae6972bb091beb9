"""Read the files of a model that runs later into the system's cache."""

import logging
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from wan_sp.sp_backend.memory import can_cache
from wan_sp.weights.upload import THREAD_NAME

logger = logging.getLogger(__name__)

_READ_BYTES = 2**20


class ReadAhead:
    """Reads files into the system's cache in a thread, until it is stopped or dropped.

    It reads nothing unless they fit there beside `cached_bytes` of other files.
    """

    def __init__(self, files: Sequence[Path], cached_bytes: int = 0) -> None:
        self._stop = threading.Event()
        arguments = files, cached_bytes, self._stop
        self._thread = threading.Thread(target=_read, args=arguments, name=THREAD_NAME, daemon=True)
        self._thread.start()
        weakref.finalize(self, self._stop.set)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()


def _read(files: Sequence[Path], cached_bytes: int, stop: threading.Event) -> None:
    buffer = bytearray(_READ_BYTES)
    try:
        for file in files if can_cache(cached_bytes + sum(x.stat().st_size for x in files)) else ():
            with file.open("rb", buffering=0) as stream:
                while not stop.is_set() and stream.readinto(buffer):
                    pass
    except OSError as error:  # A file that was removed stays mapped, so its model may still run.
        logger.debug("A model's file was not read ahead: %s", error)
