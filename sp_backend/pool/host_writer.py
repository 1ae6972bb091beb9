"""Copy a GPU's results into host memory while the GPU goes on."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

_MAX_PENDING = 2


class HostWriter:
    """Writes tensors into views of host memory, such as a `SharedTensor`'s. All is written when it exits.

    A plain copy into pageable memory would stall the host until the GPU is idle, and then the GPU until the
    pages are faulted in and filled. So a side stream copies into pinned memory, and a thread from there.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._stream: torch.cuda.Stream | None = None

    def write(self, target: Tensor, source: Tensor) -> None:
        """Do `target.copy_(source)` in the background. `source` may be dropped, but must not be changed."""
        arrival = None
        if source.is_cuda:
            self._stream = self._stream or torch.cuda.Stream(source.device)
            self._stream.wait_stream(torch.cuda.current_stream(source.device))
            source.record_stream(self._stream)
            with torch.cuda.stream(self._stream):
                source = source.to("cpu", non_blocking=True)  # torch pins the result.
            arrival = torch.cuda.Event(blocking=True)
            arrival.record(self._stream)
        self._pending.append(self._thread.submit(_copy, target, source, arrival))
        if len(self._pending) > _MAX_PENDING:
            self._pending.popleft().result()

    def __enter__(self) -> "HostWriter":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._thread.shutdown()
        while self._pending:
            self._pending.popleft().result()


def _copy(target: Tensor, source: Tensor, arrival: torch.cuda.Event | None) -> None:
    if arrival is not None:
        arrival.synchronize()
    with torch.inference_mode():  # The mode is per thread, and `target` may have been made in it.
        target.copy_(source)
