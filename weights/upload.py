"""Copy tensors from host memory to a device in the background, through a small ring of pinned buffers.

A copy from pageable memory, as a mapped file is, blocks the host. Here a thread reads each piece into the
ring, and a side stream takes it from there. CPU ranks run the same steps, with streams that do nothing.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.events import record_event

PIECES = 4
PIECE_BYTES = 2**24
"""A power of two, since torch rounds pinned allocations up to one."""
THREAD_NAME = "wan-sp weights"

Copies = Sequence[tuple[Tensor, Tensor]]
"""Contiguous tensors on the device, each with its source in host memory, which may have another dtype."""
Upload = Future[Any]
"""It is done once its last copy is in the side stream's queue. Its result is an event behind that."""


class Uploader:
    """Makes uploads in the order in which they are started. It has a thread and a ring only while open."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._open: tuple[ThreadPoolExecutor, _Ring] | None = None
        self._threads: list[ThreadPoolExecutor] = []
        self._stream: Any = None
        weakref.finalize(self, _abandon, self._threads)

    def start(self, copies: Copies, to_host: bool = False) -> Upload:
        """Start copies that the device makes after all the work that its current stream has been given.

        With `to_host` each goes the other way, from the device's tensor to a contiguous one in host memory.
        """
        if self._open is None:
            self._stream = self._stream or _side_stream(self._device)
            thread = ThreadPoolExecutor(1, THREAD_NAME)
            self._open = thread, _Ring(self._device, self._stream)
            self._threads.append(thread)
        copies = [(x, source) for x, source in copies if type(x) is Tensor and not x.is_meta]  # Not traced.
        for x, _ in copies if self._device.type == "cuda" else ():
            x.record_stream(self._stream)  # If it is dropped too soon, its memory is not used again yet.
        thread, ring = self._open
        after = record_event(self._device, self._current_stream())
        return thread.submit(ring.download if to_host else ring.upload, copies, after)

    def wait(self, upload: Upload) -> None:
        """Have the current stream wait for an upload, or raise the error that the thread met in it."""
        stream = self._current_stream()
        record_event(self._device, stream)  # So that the GPU has its work while the host waits.
        stream.wait_event(upload.result())

    def close_when_done(self) -> None:
        """Let the thread end and the ring go by themselves, after the uploads that have been started."""
        if self._open:
            (thread, _), self._open = self._open, None
            thread.shutdown(wait=False)

    def close(self) -> None:
        """Cancel the uploads that have not begun, and wait for the rest. It may be used again."""
        self.close_when_done()
        _abandon(self._threads)
        while self._threads:
            self._threads.pop().shutdown()
        if self._stream:
            self._current_stream().wait_stream(self._stream)
        self._stream = None

    def _current_stream(self) -> Any:
        return _module(self._device).current_stream(self._device)


class _Ring:
    """The thread's side of an `Uploader`."""

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._device, self._stream = device, stream
        self._pieces: deque[tuple[Tensor, Any]] = deque()  # Each with the event after its last copy.

    def upload(self, copies: Copies, after: Any) -> Any:
        return self._run(self._copy, copies, after)

    def download(self, copies: Copies, after: Any) -> Any:
        return self._run(self._copy_back, copies, after)

    @torch.inference_mode()  # Modes are per thread. In this one, tensors of any kind may be written to.
    def _run(self, copy: Callable[[Tensor, Tensor], None], copies: Copies, after: Any) -> Any:
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            self._stream.wait_event(after)
            for on_device, on_host in _in_pieces(copies):
                copy(on_device, on_host)
            return record_event(self._device, self._stream)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        piece = self._free_piece()
        staged = piece[: target.nbytes].view(target.dtype).copy_(source)
        self._transfer(piece, target, staged)

    def _copy_back(self, source: Tensor, target: Tensor) -> None:
        piece = self._free_piece()
        staged = piece[: source.nbytes].view(source.dtype)
        self._transfer(piece, staged, source).synchronize()
        target.copy_(staged)

    def _free_piece(self) -> Tensor:
        if len(self._pieces) < PIECES:
            is_pinned = self._device.type == "cuda"
            return torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        piece, was_read = self._pieces.popleft()
        was_read.synchronize()
        return piece

    def _transfer(self, piece: Tensor, target: Tensor, source: Tensor) -> Any:
        """Start a copy to or from a piece, and return the event after it."""
        with _module(self._device).stream(self._stream):
            target.copy_(source, non_blocking=True)
        self._pieces.append((piece, done := record_event(self._device, self._stream)))
        return done


def _in_pieces(copies: Copies) -> Iterator[tuple[Tensor, Tensor]]:
    for whole, values in copies:
        target, source = whole.view(-1), values.contiguous().view(-1)
        if target.dtype == source.dtype and len(target) > 1:  # The CPU copies fp8 a value at a time.
            target, source = target.view(torch.uint8), source.view(torch.uint8)
        step = PIECE_BYTES // target.itemsize
        for start in range(0, len(target), step):
            yield target[start : start + step], source[start : start + step]


def _module(device: torch.device) -> Any:
    return torch.cuda if device.type == "cuda" else torch.cpu


def _side_stream(device: torch.device) -> Any:
    return _cuda_stream(device) if device.type == "cuda" else torch.cpu.Stream()


@functools.cache
def _cuda_stream(device: torch.device) -> Any:
    """Return the one stream for uploads. torch deals 32 in turn, so a new one may be the exchange's."""
    return torch.cuda.Stream(device)


def _abandon(threads: Sequence[ThreadPoolExecutor]) -> None:
    for thread in threads:
        thread.shutdown(wait=False, cancel_futures=True)
