"""Give the model that runs next a head start, while another still runs."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from wan_sp.sp_backend.memory import DeviceMemory, can_cache
from wan_sp.weights.prefetch import BlockWeights
from wan_sp.weights.resident import ResidentLoader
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


class HeadStart:
    """One model's files in the system's cache, and as many of its blocks on the device as there is room for.

    It is evicted like a model, and so changes neither a placement nor what another model can have.
    """

    def __init__(self) -> None:
        self._reader: ReadAhead | None = None
        self._loader: ResidentLoader | None = None

    @property
    def has_begun(self) -> bool:
        return self._reader is not None

    @property
    def resident_bytes(self) -> int:
        return self._loader.resident_bytes if self._loader else 0

    def read(self, files: Sequence[Path], cached_bytes: int) -> None:
        self._reader = ReadAhead(files, cached_bytes)

    def load(self, loader: ResidentLoader, budget: int, memory: DeviceMemory) -> None:
        """Start to upload as many of the first blocks as fit in `budget` bytes. Not during a forward."""
        torch.cuda.empty_cache()  # Or the weights would split the pieces that activations need.
        with contextlib.suppress(torch.OutOfMemoryError):  # Another process has just taken the room.
            loader.start(budget)
            self._loader = loader
            memory.evictables.add(self)

    def claim(self, blocks: Sequence[BlockWeights] | None) -> ResidentLoader | None:
        """End the head start. Return its loader if that is for these blocks, and else free its memory."""
        reader, loader, self._reader, self._loader = self._reader, self._loader, None, None
        if reader:
            reader.stop()
        if loader:
            loader.close()
        return loader if loader and blocks is not None and loader.is_for(blocks) else None

    def evict(self) -> None:
        self.claim(None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy as one that has not begun."""
        return HeadStart, ()
