"""Evict encoders to make space for the large models, and give advice when memory runs out anyway."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.models.patching import has_accelerate_hook, is_offloaded_by_others
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.out_of_memory import out_of_memory

ENCODERS = ("text_encoder", "image_encoder")


def bytes_of(model: nn.Module, device: torch.device) -> int:
    """Return the bytes of the model's weights that are on `device`."""
    return sum(x.numel() * x.itemsize for x in model.parameters() if x.device == device)


class EvictableEncoder:
    """Moves an encoder to host memory when space is needed, and back to its input's device when called."""

    def __init__(
        self, model: nn.Module, device: torch.device, free_memory: "weakref.ref[Callable[[int], None]]"
    ) -> None:
        self._model = weakref.ref(model)
        self._device = device
        self._free_memory = free_memory
        self.hook = model.register_forward_pre_hook(self, with_kwargs=True)

    @property
    def resident_bytes(self) -> int:
        model = self._model()
        return (
            bytes_of(model, self._device) if model and self._device != CPU and _is_ours_to_move(model) else 0
        )

    def evict(self) -> None:
        if model := self._model():
            model.to(CPU)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy as a hook that does nothing: a copy of the encoder is not ours to move."""
        return partial, (_do_nothing,)

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        device = next(x.device for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        if device != CPU and (size := bytes_of(model, CPU)) and _is_ours_to_move(model):
            if free_memory := self._free_memory():
                free_memory(size + HEADROOM_BYTES)
            model.to(device)


def _do_nothing(*hook_args: object) -> None:
    pass


def _is_ours_to_move(model: nn.Module) -> bool:
    is_hooked = has_accelerate_hook(model) or is_offloaded_by_others(model)
    return not (is_hooked or getattr(model, "is_quantized", False))


def memory_advice(placement: str) -> AbstractContextManager[None]:
    """Add advice that suits this weight placement to an out-of-memory error."""
    first = "" if placement == "offload" else "weight_placement='offload', "
    return out_of_memory(
        f"{first}torch_dtype=torch.bfloat16, an fp8 or GGUF transformer, more ranks or a smaller video, "
        "or for the text encoder enable_sequential_cpu_offload(), or for the VAE vae.enable_tiling()"
    )
