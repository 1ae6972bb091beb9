"""ComfyUI's management of memory: its devices, and the models that it has loaded on them."""

from collections.abc import Callable
from typing import Any

import comfy.model_management as management
import torch

from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.comfy.objects import Patcher

PREFETCHER = "comfy.model_prefetch.make_prefetch_queue"


def turn_off() -> None:
    """Stop ComfyUI from moving models and prefetching blocks: in a worker, we place them."""
    management.load_models_gpu = do_nothing = lambda *args, **kwargs: None
    if comfy_names.find(PREFETCHER):
        module, _, name = PREFETCHER.rpartition(".")
        setattr(comfy_names.find(module), name, do_nothing)


def model_device() -> torch.device:
    return management.get_torch_device()


def vae_device() -> torch.device:
    return management.vae_device()


class LoadedModels:
    """ComfyUI's own models on one device, as an `Evictable`. Those that are `spared` are never evicted."""

    def __init__(self, device: torch.device, spared: Callable[[Patcher], bool]) -> None:
        self._device = device
        self._spared = spared

    def _loaded(self, are_spared: bool) -> list[Any]:
        here = (x for x in management.current_loaded_models if x.device == self._device and x.model)
        return [loaded for loaded in here if self._spared(loaded.model) == are_spared]

    @property
    def resident_bytes(self) -> int:
        return sum(loaded.model.loaded_size() for loaded in self._loaded(are_spared=False))

    def evict(self) -> None:
        management.free_memory(1e30, self._device, keep_loaded=self._loaded(are_spared=True))
