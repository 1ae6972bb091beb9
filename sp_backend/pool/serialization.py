"""Serialize values as buffers: a pickle, then the bytes of each tensor in it. Tensors arrive on the CPU.

A `SharedTensor` travels by reference. Devices travel under the caller's names for them, which a worker that
sees one GPU translates.
Pickles pass only between processes of one program, never from a file or a listening socket.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from wan_sp.sp_backend.gpu_visibility import from_parents, to_parents
from wan_sp.sp_backend.pool.channel import Buffer
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor


def pack(value: object) -> list[Buffer]:
    """Serialize a copy of `value`, so that the caller may change its tensors while this waits to be sent."""
    buffers: list[pickle.PickleBuffer] = []
    stream = io.BytesIO()
    pickler = _Pickler(stream, protocol=5, buffer_callback=buffers.append)
    pickler.shared = []
    pickler.dump(value)
    head = _Pickle(stream.getvalue())
    head.shared = pickler.shared
    return [head, *(buffer.raw() for buffer in buffers)]


def unpack(message: Sequence[Buffer]) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


class _Pickle(bytes):
    """A pickle that keeps alive the shared tensors to which it refers."""

    shared: list[SharedTensor]


class _Pickler(pickle.Pickler):
    shared: list[SharedTensor]

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, SharedTensor):
            self.shared.append(value)
        if isinstance(value, torch.device):
            return _device, (str(to_parents(value)),)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        copy = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        copy.view(value.shape).copy_(value.detach())
        # Not its memoryview: the collector cannot clear one that has been lent out, in a failure's traceback.
        array: Any = copy.view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(array), value.dtype, value.shape)


def _device(name: str) -> torch.device:
    return from_parents(torch.device(name))


def _tensor(buffer: Buffer, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    if not shape.numel():  # frombuffer refuses an empty buffer.
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype).view(shape)
