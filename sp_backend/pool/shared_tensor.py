"""A tensor that a caller and its workers all map, so that frames need not go through a pipe.

Its memory has no name in any file system, and goes with the last process that maps it, however that ends. On
Linux it is a memfd, which the size of /dev/shm does not limit. On Windows it is a section of the page file.
"""

import ctypes
import math
import mmap
import os
import sys
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.shm.segment import is_windows, section

_MFD_CLOEXEC = 1


class SharedTensor:
    """An uninitialized, contiguous CPU tensor. As a job's argument it travels by reference.

    Only the caller can make one. The pool keeps it until the call has ended, and `tensor` outlives it.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape, self.dtype = torch.Size(shape), dtype
        self._size = max(1, math.prod(shape)) * dtype.itemsize  # Nothing empty can be mapped.
        self._name = f"wan-sp-{uuid.uuid4().hex}" if is_windows() else self._new_file()
        self.tensor  # noqa: B018 - mapping a section is what creates it

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype | None = None) -> "SharedTensor":
        """Copy a tensor of any device and strides into shared memory, in one pass."""
        shared = cls(tensor.shape, dtype or tensor.dtype)
        shared.tensor.copy_(tensor.detach())
        return shared

    @cached_property
    def tensor(self) -> Tensor:
        if is_windows():
            memory = section(self._name, self._size)
        else:
            with Path(self._name).open("r+b") as file:
                memory = mmap.mmap(file.fileno(), self._size)
        return torch.frombuffer(memory, dtype=self.dtype)[: self.shape.numel()].view(self.shape)

    def prefault(self) -> None:
        """Have the system allocate every page now. It only reads, so the workers may be writing meanwhile.

        A fresh page costs more to fault in than to fill. Call this while waiting for the workers.
        """
        self.tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].sum()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tensor"}

    def _new_file(self) -> str:
        """Create the memory. Return the path by which workers can open it while this object lives."""
        if sys.platform == "linux":  # conda's and uv's builds of Python may lack os.memfd_create.
            descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"wan-sp", _MFD_CLOEXEC)
            if descriptor < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:  # macOS, which has no GPUs for us, has no unnamed memory that can be opened again either.
            descriptor, path = tempfile.mkstemp(prefix="wan-sp-")
            weakref.finalize(self, os.unlink, path)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, self._size)
        return path
