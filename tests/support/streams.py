"""Checks the order of streams and events without a GPU, with the bookkeeping of torch's CUDA sanitizer.

The CPU's streams, which do nothing, are replaced by ones that keep notes. A collective runs on a stream of
its own, as under NCCL: that waits for the current one when it is posted, and the reverse when it is awaited.
"""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.cuda._sanitizer import EventHandler
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class Stream:
    def __init__(self, order):
        self.order, self.number = order, next(order.numbers)
        order.handler._handle_stream_creation(self.number)

    def record_event(self):
        event = next(self.order.numbers)
        self.order.handler._handle_event_creation(event)
        self.order.handler._handle_event_record(event, self.number)
        return event

    def wait_event(self, event):
        self.order.handler._handle_event_wait(event, self.number)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Work:
    def __init__(self, order, works):
        self.order, self.works, self.done = order, works, order.nccl.record_event()

    def wait(self):
        with _disable_current_modes():
            for work in self.works:
                work.wait()
        self.order.current.wait_event(self.done)


class StreamOrder(TorchDispatchMode):
    """`races` names each two operators that touch one storage, one of them writing, in no fixed order."""

    def __init__(self):
        super().__init__()
        self.handler, self.numbers, self.races = EventHandler(), itertools.count(1), []
        self.current, self.nccl = Stream(self), Stream(self)
        self._storages = {}  # Kept, so that no later one gets the same address.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func.namespace == "c10d" or "empty" in func.__name__):
            self.launch(self.current, func.__name__, (args, kwargs), result)
        return result

    def launch(self, stream, name, reads, writes):
        reads, writes = self._keys(reads), self._keys(writes)
        names = {key: [] for key in reads | writes}
        errors = self.handler._handle_kernel_launch(stream.number, reads - writes, writes, set(), name, names)
        self.races += [(error.previous_access.operator, name) for error in errors]

    def _keys(self, values):
        storages = [
            x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.numel()
        ]
        for storage in storages:
            if storage._cdata not in self._storages:
                self._storages[storage._cdata] = storage
                self.handler.tensors_accessed.create_tensor(storage._cdata, None)
        return {storage._cdata for storage in storages}

    def _post(self, reads, writes, start):
        self.nccl.wait_stream(self.current)
        self.launch(self.nccl, "collective", reads, writes)
        with _disable_current_modes():
            return Work(self, start())

    @contextlib.contextmanager
    def _on(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextlib.contextmanager
    def watching(self):
        all_to_all, batch = dist.all_to_all_single, dist.batch_isend_irecv

        def post_all_to_all(output, source, *args, **kwargs):
            return self._post(source, output, lambda: [all_to_all(output, source, *args, **kwargs)])

        def post_batch(operations):
            sent, received = (
                [x.tensor for x in operations if x.op.__name__ == way] for way in ("isend", "irecv")
            )
            return [self._post(sent, received, lambda: batch(operations))]

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(dist, "all_to_all_single", post_all_to_all)
            patch.setattr(dist, "batch_isend_irecv", post_batch)
            patch.setattr(torch.cpu, "Stream", lambda: Stream(self))
            patch.setattr(torch.cpu, "current_stream", lambda device=None: self.current)
            patch.setattr(torch.cpu, "stream", self._on)
            yield self
