"""Track how strongly each LoRA acts on each layer, by peft's rules. No tensor is read here.

peft keeps this state in each layer that it wraps, and its layers can disagree: one in which anything is fused
ignores every other LoRA, and one that is wrapped after `disable_lora` starts enabled. A script's video
depends on that, so the ledger is kept by layer too.
"""

import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wan_sp.models.loading.lora_files import LoraDeltas


@dataclass(frozen=True, eq=False)
class Lora:
    """The tensors of one LoRA. They never change, so `key` stands for them in other processes."""

    deltas: LoraDeltas
    is_implied: bool = False
    """Whether it went to this expert for its keys alone, when the file was loaded with no choice of one."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lora":
        return self


class Term(NamedTuple):
    """One LoRA's part in one layer."""

    key: str
    strength: float
    is_fused: bool = False
    """If so it counts as part of the weight: it is saved, and a forward's `scale` leaves it alone."""


Terms = dict[str, list[Term]]
"""Keyed by layer name."""


def layers_of(parameters: Iterable[str]) -> list[str]:
    """Return the names of the layers that own these parameters, in order."""
    return list(dict.fromkeys(name.rpartition(".")[0] for name in parameters))


@dataclass
class _Layer:
    """The state of one of peft's layers."""

    active: Sequence[str] = ()
    strengths: dict[str, float] = field(default_factory=dict)
    """Of each LoRA that this layer has."""
    fused: list[str] = field(default_factory=list)
    is_enabled: bool = True

    def own(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.strengths]


class LoraLedger:
    """The LoRAs of one transformer. Its caller has checked the arguments."""

    def __init__(self) -> None:
        self.loras: dict[str, Lora] = {}
        self.left_in_weights: set[str] = set()
        """The LoRAs that were unfused at another strength than they were fused at."""
        self._layers: dict[str, _Layer] = {}  # In the model's order.
        self._in_weights: dict[str, dict[Lora, float]] = {}  # By layer. It outlasts unloading.

    @property
    def active(self) -> list[str]:
        """The active LoRAs. As in diffusers, the first layer speaks for all."""
        return [name for name in self._first.active if name in self.loras]

    @property
    def fused(self) -> set[str]:
        return {name for layer in self._layers.values() for name in layer.fused}

    @property
    def _first(self) -> _Layer:
        return next(iter(self._layers.values()), _Layer())

    def default_name(self, in_peft: Sequence[str] = ()) -> str:
        """Return a free name for a new LoRA. `in_peft` are the names of the model's other adapters."""
        names = (f"default_{number}" for number in itertools.count(len(self._first.strengths) + len(in_peft)))
        return next(name for name in names if name not in (*self.loras, *in_peft))

    def tensors(self) -> dict[str, LoraDeltas]:
        """Return the deltas of every LoRA that is loaded or in the weights, by key."""
        loras = itertools.chain(self.loras.values(), *self._in_weights.values())
        return {lora.key: lora.deltas for lora in loras}

    def terms(self) -> Terms:
        """Return what a forward adds to each layer."""
        terms = {
            where: [Term(lora.key, strength, is_fused=True) for lora, strength in fused.items()]
            for where, fused in self._in_weights.items()
        }
        for where, layer in self._layers.items():
            for name in layer.own(layer.active) if layer.is_enabled and not layer.fused else ():
                terms.setdefault(where, []).append(Term(self.loras[name].key, layer.strengths[name]))
        return terms

    def add(self, name: str, lora: Lora, layers: Sequence[str]) -> None:
        """Add a LoRA at strength 1, or replace its tensors. `layers` are all the model's, in order."""
        own, active = set(layers_of(lora.deltas)), self._first.active
        wrapped = (where for where in layers if where in own or where in self._layers)
        self._layers = {where: self._layers.get(where) or _Layer(active) for where in wrapped}
        self.loras[name] = lora
        for where in own:
            self._layers[where].strengths[name] = 1.0

    def activate(self, names: Sequence[str]) -> None:
        for layer in self._layers.values():
            layer.active = tuple(names)

    def set_strength(self, name: str, strength_at: Callable[[str], float]) -> None:
        for where, layer in self._layers.items():
            if name in layer.strengths:
                layer.strengths[name] = strength_at(where)

    def set_enabled(self, is_enabled: bool) -> None:
        for layer in self._layers.values():
            layer.is_enabled = is_enabled

    def delete(self, name: str) -> None:
        """Remove a LoRA. A layer in which it was the only active one turns to the first that is left."""
        self.loras.pop(name, None)
        for layer in self._layers.values():
            layer.strengths.pop(name, None)
            if name in layer.active:
                layer.active = [x for x in layer.active if x != name] or sorted(layer.strengths)[:1]

    def unload(self) -> None:
        """Remove all the LoRAs, but for what is fused."""
        self.loras, self._layers = {}, {}

    def fuse(self, names: Sequence[str] | None, scale: float) -> None:
        """Fuse these LoRAs, or the active ones. `scale` changes the active ones' strengths for good."""
        for where, layer in self._layers.items():
            for name in layer.own(layer.active):
                layer.strengths[name] *= scale
            for name in [
                x for x in layer.own(layer.active if names is None else names) if x not in layer.fused
            ]:
                self._add_to_weight(where, name, layer.strengths[name])
                layer.fused.append(name)

    def unfuse(self) -> None:
        for where, layer in self._layers.items():
            self._unfuse(where, layer)

    def is_changed_by_forward(self, scale: float) -> bool:
        layers = self._layers.values()
        is_reset = scale == 0 and any(x.strengths[name] != 1 for x in layers for name in x.own(x.active))
        return is_reset or next(self._disabled_but_fused(), None) is not None

    def run_forward(self, scale: float) -> None:
        """Do what a forward does: disabled layers unfuse, and a `scale` of 0 resets the active strengths."""
        for where, layer in list(self._disabled_but_fused()):
            self._unfuse(where, layer, scale)
        for layer in self._layers.values() if scale == 0 else ():
            layer.strengths |= dict.fromkeys(layer.own(layer.active), 1.0)

    def _disabled_but_fused(self) -> Iterator[tuple[str, _Layer]]:
        return (
            (where, layer) for where, layer in self._layers.items() if layer.fused and not layer.is_enabled
        )

    def _unfuse(self, where: str, layer: _Layer, scale: float = 1.0) -> None:
        """Subtract the fused LoRAs at their present strengths. One that was deleted stays."""
        for name in layer.own(layer.fused):
            strength = layer.strengths[name] * (scale if name in layer.active else 1.0)
            if self._add_to_weight(where, name, -strength):
                self.left_in_weights.add(name)
        layer.fused = []

    def _add_to_weight(self, where: str, name: str, strength: float) -> bool:
        """Return whether any of the LoRA is in the weight afterwards."""
        in_weight, lora = self._in_weights.setdefault(where, {}), self.loras[name]
        before = in_weight.pop(lora, 0.0)
        if not math.isclose(before, -strength):
            in_weight[lora] = before + strength
        return lora in in_weight
