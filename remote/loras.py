"""A proxy's LoRAs. The caller reads them and keeps the ledger, and each worker is sent what it lacks.

So fresh workers get the LoRAs that are loaded now, whatever has become of their files.
"""

import weakref
from collections.abc import Mapping

import torch
from diffusers import ModelMixin

from wan_sp.models.loading.lora_files import LoraDeltas
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.models.transformer.lora_ledger import Terms
from wan_sp.models.transformer.lora_methods import LoraMethods
from wan_sp.remote.proxy import ModelProxy
from wan_sp.sp_backend.pool.worker import Worker

_TENSORS, _TERMS = "LoRA tensors ", "LoRA terms"
"""The settings in the replay log. The first is followed by a LoRA's key."""


class RemoteLoras(LoraMethods):
    def __init__(self, proxy: ModelProxy) -> None:
        super().__init__()
        self._proxy = weakref.ref(proxy)  # A cycle would keep the workers after the proxy was dropped.
        self._handle = proxy.handle
        self._is_in_step = True

    @property
    def model(self) -> ModelMixin:
        return self._proxy()

    def shapes(self) -> dict[str, torch.Size]:
        return self._handle.submit(_shapes, local=True).result()[0]

    def apply(self, tensors: Mapping[str, LoraDeltas], terms: Terms) -> None:
        self._is_in_step, held = False, self._handle.settings
        for key in (key for key in tensors if _TENSORS + key not in held):
            self._handle.change(_receive, key, tensors[key], setting=_TENSORS + key)
        if tensors or _TERMS in held:
            self._handle.change(_apply, list(tensors), terms, setting=_TERMS, is_default=not tensors)
        for setting in (x for x in held if x.startswith(_TENSORS)):
            if (key := setting.removeprefix(_TENSORS)) not in tensors:
                self._handle.change(_drop, key, setting=setting, is_default=True)
        self._is_in_step = True

    def add_adapter(self, adapter_config: object, adapter_name: str = "default") -> None:
        raise self.model.refusal("add_adapter() would add layers to")

    def _peft_layers(self) -> list[torch.nn.Module]:
        return []

    def catch_up(self) -> None:
        """Bring the workers back to the ledger, if a change was interrupted on its way to them."""
        if not self._is_in_step:
            self.apply(self.ledger.tensors(), self.ledger.terms())


def _shapes(worker: Worker, model: ModelMixin) -> dict[str, torch.Size]:
    return adapters_of(model).shapes()


def _receive(worker: Worker, model: ModelMixin, key: str, deltas: LoraDeltas) -> None:
    adapters_of(model).received[key] = deltas


def _drop(worker: Worker, model: ModelMixin, key: str) -> None:
    adapters_of(model).received.pop(key, None)


def _apply(worker: Worker, model: ModelMixin, keys: list[str], terms: Terms) -> None:
    adapters = adapters_of(model)
    adapters.apply({key: adapters.received[key] for key in keys}, terms)
    torch.cuda.empty_cache()  # The caller may share this GPU, and cannot use what we have cached.
