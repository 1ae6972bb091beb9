"""The caller's global settings at a call of one of diffusers' models, for the workers to follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from diffusers.models.attention_dispatch import attention_backend

from wan_sp.models import attention_backends  # noqa: F401 - it adds names that the caller may have made active
from wan_sp.models.patching import active_attention_backend
from wan_sp.sp_backend.torch_settings import TorchSettings


class CallSettings(NamedTuple):
    """torch's settings, and the attention backend that diffusers has active."""

    of_torch: TorchSettings
    attention: str

    @classmethod
    def capture(cls, device: torch.device) -> "CallSettings":
        return cls(TorchSettings.capture(device), active_attention_backend().value)

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        with self.of_torch.applied(device), attention_backend(self.attention):
            yield
