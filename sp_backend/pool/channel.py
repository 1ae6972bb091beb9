"""Messages over a pipe. A message is a list of buffers, so that tensors are never copied into one.

Its first buffer is its kind. A worker runs calls in order, and acts on the other kinds at once.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import IO

from wan_sp.sp_backend.safe_stdio import is_broken_pipe

Buffer = bytes | bytearray | memoryview

GREETING = b"wan-sp worker\n"
"""The first bytes that a worker sends. Whatever Python printed before them is skipped."""

CALL = b"call"
"""A header and a job, or the reply to them."""
PING = b"ping"
"""A message that the worker echoes."""
HEARTBEAT = b"heartbeat"
"""A request for a heartbeat, or the reply that holds one."""
CANCEL = b"cancel"
"""The number of a call whose result nobody wants any more."""
LOG = b"log"
"""A worker's log record."""

_LENGTH = struct.Struct("<Q")


def greet(pipe: IO[bytes]) -> None:
    _write(pipe, [GREETING])


def send(pipe: IO[bytes], message: Sequence[Buffer]) -> None:
    """Write a message. Raises `BrokenPipeError` once the other end is gone."""
    parts = [part for buffer in message for part in (_LENGTH.pack(len(buffer)), buffer)]
    _write(pipe, [_LENGTH.pack(len(message)), *parts])


def receive(pipe: IO[bytes]) -> list[bytearray]:
    """Read the next message. Raises `EOFError` once the other end is gone."""
    return [_read(pipe, _read_length(pipe)) for _ in range(_read_length(pipe))]


def _write(pipe: IO[bytes], buffers: Iterable[Buffer]) -> None:
    try:
        for buffer in buffers:
            pipe.write(buffer)
        pipe.flush()
    except OSError as error:
        if is_broken_pipe(error):
            raise BrokenPipeError(*error.args) from None
        raise


def _read_length(pipe: IO[bytes]) -> int:
    return _LENGTH.unpack(_read(pipe, _LENGTH.size))[0]


def _read(pipe: IO[bytes], size: int) -> bytearray:
    buffer = bytearray(size)
    if pipe.readinto(buffer) != size:  # type: ignore[attr-defined]
        raise EOFError
    return buffer
