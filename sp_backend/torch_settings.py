"""torch's global settings that affect a model's result, captured in the caller and applied in the workers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ATTENTION_KERNELS = ("flash", "mem_efficient", "cudnn", "math")


def output_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a model gives for the input `x`, known without running it."""
    return _autocast_dtype(x.device) or x.dtype


class TorchSettings(NamedTuple):
    """The caller's settings at the time of a call, for its workers to follow."""

    autocast: torch.dtype | None
    matmul_tf32: bool
    conv_tf32: bool
    fp16_accumulation: bool
    conv_autotune: bool
    attention_kernels: tuple[bool, ...]
    """Which of `_ATTENTION_KERNELS` are enabled."""
    default_dtype: torch.dtype

    @classmethod
    def capture(cls, device: torch.device) -> "TorchSettings":
        backends: Any = torch.backends
        return cls(
            autocast=_autocast_dtype(device),
            matmul_tf32=backends.cuda.matmul.fp32_precision == "tf32",
            conv_tf32=backends.cudnn.conv.fp32_precision == "tf32",
            fp16_accumulation=backends.cuda.matmul.allow_fp16_accumulation,
            conv_autotune=backends.cudnn.benchmark,
            attention_kernels=tuple(getattr(backends.cuda, f"{x}_sdp_enabled")() for x in _ATTENTION_KERNELS),
            default_dtype=torch.get_default_dtype(),
        )

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Apply the settings in a worker. The backend flags stay as set until the next call sets them."""
        # torch has two names for these. Only setting the older leaves both fit to be read.
        torch.backends.cuda.matmul.allow_tf32 = self.matmul_tf32
        torch.backends.cudnn.allow_tf32 = self.conv_tf32
        torch.backends.cuda.matmul.allow_fp16_accumulation = self.fp16_accumulation
        torch.backends.cudnn.benchmark = self.conv_autotune
        for name, is_enabled in zip(_ATTENTION_KERNELS, self.attention_kernels, strict=True):
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_enabled)
        torch.set_default_dtype(self.default_dtype)
        autocast = torch.autocast(device.type, self.autocast) if self.autocast else nullcontext()
        with torch.no_grad(), autocast:
            yield


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None
