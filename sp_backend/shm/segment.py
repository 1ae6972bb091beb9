"""Shared memory that goes with the last process that maps it, however that ends.

On POSIX it is a file with no name, whose descriptor is passed to the peer. On Windows it is a named section
of the page file, which the system counts references to.
"""

import logging
import mmap
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def is_windows() -> bool:
    return sys.platform == "win32"


def shared_folder() -> Path:
    """Return the folder whose files are in memory, or the temporary one where there is none."""
    return Path("/dev/shm" if sys.platform == "linux" else tempfile.gettempdir())


class Segment:
    """New shared memory. Its pages are reserved at once: a lack is an `OSError` now, and no SIGBUS later."""

    def __init__(self, size: int) -> None:
        self._name = f"wan-sp-{uuid.uuid4().hex}"
        if is_windows():
            self._file, self._memory = None, section(self._name, size)
            return
        self._file = tempfile.TemporaryFile(dir=shared_folder(), buffering=0)  # noqa: SIM115
        try:
            self._file.write(bytes(size))
            self._file.write(bytes(1))  # A write that was cut short raises only at the next.
            self._memory = mmap.mmap(self._file.fileno(), size)
        except OSError:
            self.close()
            raise

    def share(self, connection: Connection) -> Tensor:
        """Give it to the peer, which calls `attach`. Return its bytes."""
        if self._file is None:
            connection.send_bytes(self._name.encode())
        else:
            reduction.send_handle(connection, self._file.fileno(), None)
        return torch.frombuffer(self._memory, dtype=torch.uint8)

    def close(self) -> None:
        """Close the descriptor. The memory stays while a tensor views it."""
        if self._file is not None:
            self._file.close()


def attach(connection: Connection, size: int) -> Tensor:
    """Return the bytes of the segment that the peer shares."""
    if is_windows():
        return torch.frombuffer(section(connection.recv_bytes().decode(), size), dtype=torch.uint8)
    with os.fdopen(reduction.recv_handle(connection), "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


def section(name: str, size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, tagname=name)  # type: ignore[call-arg, unused-ignore]


@contextmanager
def pinned(memory: Tensor, device: torch.device) -> Iterator[None]:
    """Page-lock host memory, so that a GPU copies to and from it at full speed, and beside its kernels."""
    if device.type != "cuda":
        yield
        return
    runtime = torch.cuda.cudart()
    if status := int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        with suppress(RuntimeError):  # CUDA keeps the error for this thread's next launch.
            torch.ones(1, device=device)
        logger.warning("Shared memory could not be pinned (CUDA error %d), so transfers are slower.", status)
    try:
        yield
    finally:
        if not status:
            runtime.cudaHostUnregister(memory.data_ptr())
