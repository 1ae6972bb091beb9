"""Settings that change a model's result without being its arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, attention_backend
from torch import Tensor


def output_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a Wan model gives for the input `x`, known without running it."""
    return _autocast_dtype(x.device) or x.dtype


class Ambient(NamedTuple):
    """The caller's settings at the time of a call, for its workers to follow."""

    autocast: torch.dtype | None
    attention: str
    matmul_precision: str
    conv_precision: str

    @classmethod
    def capture(cls, device: torch.device) -> "Ambient":
        backend, _ = _AttentionBackendRegistry.get_active_backend()
        return cls(_autocast_dtype(device), backend.value, *(kernel.fp32_precision for kernel in _kernels()))

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """For workers only: the precisions stay set, until the next call sets its own."""
        matmul, conv = _kernels()
        matmul.fp32_precision, conv.fp32_precision = self.matmul_precision, self.conv_precision
        autocast = torch.autocast(device.type, self.autocast, enabled=self.autocast is not None)
        with torch.no_grad(), autocast, attention_backend(self.attention):
            yield


def _kernels() -> tuple[Any, Any]:
    """Where torch keeps the choice between full fp32 and TF32 on GPUs."""
    return torch.backends.cuda.matmul, torch.backends.cudnn.conv


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None
