"""Keep the workers' LoRAs in step with a list that the caller holds, sending only what they lack.

Nothing here enters the replay log, and the caller remembers nothing about the workers: it states the whole
list at the start of each generation. So a cancelled call or a replaced worker cannot leave them apart.
"""

import itertools
from collections.abc import Mapping, Sequence

from diffusers import WanTransformer3DModel
from torch.utils.weak import WeakTensorKeyDictionary

from wan_sp.models.loading.lora_files import LoraDelta, LoraDeltas
from wan_sp.models.state import state_of, update_state
from wan_sp.models.transformer.lora import LoraCache, adapters_of
from wan_sp.sp_backend.pool.pool import RemoteHandle
from wan_sp.sp_backend.pool.worker import Worker

Key = tuple[int, ...]
"""Identifies the tensors of one delta."""
LoraSpec = Mapping[str, Sequence[tuple[Key, float]]]
"""The keys and scales of the changes to each parameter."""


class LoraSync:
    def __init__(self) -> None:
        self._numbers = WeakTensorKeyDictionary()
        self._counter = itertools.count()

    def put(self, handle: RemoteHandle, changes: LoraDeltas) -> None:
        """Make these the only LoRA deltas on the workers' transformer."""
        wanted = {name: [(self._key(x), x.scale) for x in each] for name, each in changes.items()}
        lacking = handle.submit(_keep_only, wanted, local=True).result()[0]
        for each in changes.values():  # A parameter at a time, so that only one is ever copied.
            if sent := {key: x for x in each if (key := self._key(x)) in lacking}:
                handle.submit(_receive, sent, local=True).result()
        handle.submit(_apply, wanted, local=True).result()

    def _key(self, change: LoraDelta) -> Key:
        tensors = (x for x in (change.up, change.down) if x is not None)
        return tuple(self._numbers.setdefault(x, next(self._counter)) for x in tensors)


def _cache_of(model: WanTransformer3DModel) -> LoraCache:
    cache = state_of(model).lora_cache or LoraCache()
    update_state(model, lora_cache=cache)
    return cache


def _keep_only(worker: Worker, model: WanTransformer3DModel, wanted: LoraSpec) -> set[Key]:
    """Deactivate all deltas, drop those that are not wanted, and return the wanted keys that are missing."""
    cache = _cache_of(model)
    for name, keys in cache.keys.items():
        cache.cached.update(zip(keys, cache.active[name], strict=True))
    needed = {key for each in wanted.values() for key, _ in each}
    cache.cached = {key: x for key, x in cache.cached.items() if key in needed}
    cache.keys, cache.active = {}, {}
    adapters_of(model).put({})
    return needed - cache.cached.keys()


def _receive(worker: Worker, model: WanTransformer3DModel, sent: Mapping[Key, LoraDelta]) -> None:
    _cache_of(model).cached.update(sent)


def _apply(worker: Worker, model: WanTransformer3DModel, wanted: LoraSpec) -> None:
    cache = _cache_of(model)
    cache.keys = {name: [key for key, _ in each] for name, each in wanted.items()}
    cache.active = {
        name: [cache.cached[key]._replace(scale=scale) for key, scale in each]
        for name, each in wanted.items()
    }
    cache.cached = {}
    adapters_of(model).put(cache.active)
