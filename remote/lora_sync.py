"""Keep the workers' LoRAs in step with a list that the caller holds, sending only what they lack.

Nothing here is journalled, and the caller remembers nothing about the workers: it states the whole
list at the start of each generation. So a cancelled call or a replaced worker cannot leave them apart.
"""

import itertools
from collections.abc import Mapping, Sequence

from diffusers import WanTransformer3DModel
from torch.utils.weak import WeakTensorKeyDictionary

from wan_sp.models.loading.lora_files import Change, Changes
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.sp_backend.pool.pool import Resident
from wan_sp.sp_backend.pool.worker import Worker

Key = tuple[int, ...]
"""Stands for the tensors of one change."""
Wanted = Mapping[str, Sequence[tuple[Key, float]]]
"""The keys and scales of the changes to each parameter."""

_ADAPTER = "patches"


class Patches:
    def __init__(self) -> None:
        self._numbers = WeakTensorKeyDictionary()
        self._counter = itertools.count()

    def put(self, resident: Resident, changes: Changes) -> None:
        """Make these the only changes to the resident transformer."""
        wanted = {name: [(self._key(x), x.scale) for x in each] for name, each in changes.items()}
        lacking = resident.submit(_keep_only, wanted, local=True).result()[0]
        for each in changes.values():  # A parameter at a time, so that only one is ever copied.
            if sent := {key: x for x in each if (key := self._key(x)) in lacking}:
                resident.submit(_receive, sent, local=True).result()
        resident.submit(_apply, wanted, local=True).result()

    def _key(self, change: Change) -> Key:
        tensors = (x for x in (change.up, change.down) if x is not None)
        return tuple(self._numbers.setdefault(x, next(self._counter)) for x in tensors)


class _Shelf:
    """A worker's side. Changes in force move to the device and back, so they are not also kept loose."""

    def __init__(self) -> None:
        self.loose: dict[Key, Change] = {}
        self.keys: dict[str, list[Key]] = {}
        self.in_force: Changes = {}


def _shelf_of(model: WanTransformer3DModel) -> _Shelf:
    return vars(model).setdefault("_wan_sp_shelf", _Shelf())


def _keep_only(worker: Worker, model: WanTransformer3DModel, wanted: Wanted) -> set[Key]:
    """Take all changes off, and say which of the wanted ones are not here."""
    shelf = _shelf_of(model)
    for name, keys in shelf.keys.items():
        shelf.loose.update(zip(keys, shelf.in_force[name], strict=True))
    needed = {key for each in wanted.values() for key, _ in each}
    shelf.loose = {key: x for key, x in shelf.loose.items() if key in needed}
    shelf.keys, shelf.in_force = {}, {}
    adapters_of(model).put(_ADAPTER, {})
    return needed - shelf.loose.keys()


def _receive(worker: Worker, model: WanTransformer3DModel, sent: Mapping[Key, Change]) -> None:
    _shelf_of(model).loose.update(sent)


def _apply(worker: Worker, model: WanTransformer3DModel, wanted: Wanted) -> None:
    shelf = _shelf_of(model)
    shelf.keys = {name: [key for key, _ in each] for name, each in wanted.items()}
    shelf.in_force = {
        name: [shelf.loose[key]._replace(scale=scale) for key, scale in each] for name, each in wanted.items()
    }
    shelf.loose = {}
    adapters_of(model).put(_ADAPTER, shelf.in_force)
