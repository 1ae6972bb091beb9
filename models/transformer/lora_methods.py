"""diffusers' LoRA methods of a transformer, for a real model and a proxy alike.

They keep a `LoraLedger`, and a subclass makes the layers follow it. While a model has adapters that peft put
there, each call goes to peft as well, and new LoRAs go to peft alone.
"""

import copy
import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from diffusers import ModelMixin

from wan_sp.models.loading.lora_files import LoraDeltas, LoraFile
from wan_sp.models.loading.lora_sources import LoraSource, read_lora, write_lora
from wan_sp.models.patching import has_had_peft_adapters
from wan_sp.models.transformer.lora_ledger import Lora, LoraLedger, Terms, layers_of
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.torch_build import is_world_initialized

METHODS = (
    *("load_lora_adapter", "save_lora_adapter", "add_adapter", "delete_adapters", "unload_lora"),
    *("set_adapters", "set_adapter", "active_adapters", "fuse_lora", "unfuse_lora"),
    *("enable_lora", "enable_adapters", "disable_lora", "disable_adapters"),
)
Names = str | Sequence[str]


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def among(adapter_names: Names, loaded: list[str]) -> list[str]:
    """Return the names as a list. Raises `InputError` if one is not loaded."""
    for name in listed(adapter_names):
        if name not in loaded:
            raise InputError(f"No LoRA named {name!r} is loaded; choose from {loaded}.")
    return listed(adapter_names)


def one_for_each(names: Sequence[str], weights: Any) -> list[Any]:
    """Return a weight for each name, from a sequence of them or one for all."""
    is_several = isinstance(weights, (list, tuple)) or getattr(weights, "ndim", 0) > 0
    if is_several and len(weights) != len(names):
        raise InputError(f"{weights!r} are not strengths for {list(names)}; give one number for each.")
    return list(weights) if is_several else [weights] * len(names)


def strength_by_layer(weight: Any) -> Callable[[str], float]:
    """Read a strength: a number, None for 1, or a dict of them by a part of a layer's name."""
    by_part = weight if isinstance(weight, Mapping) else {"": weight}
    numbers = {part: _number(x) for part, x in by_part.items()}
    return lambda layer: next((x for part, x in numbers.items() if part in layer), 1.0)


def _number(value: object) -> float:
    if value is None:
        return 1.0
    if not (isinstance(value, SupportsFloat) and math.isfinite(value)):
        raise InputError(f"Values such as {value!r} are not strengths; give a finite number.")
    return float(value)


def warn(message: str) -> None:
    """Warn once, however many ranks run the script."""
    if not (is_world_initialized() and dist.get_rank()):
        warnings.warn(message, stacklevel=2)


class LoraMethods(ABC):
    """The methods of diffusers' `PeftAdapterMixin`. One that raises changes nothing."""

    def __init__(self) -> None:
        self.ledger = LoraLedger()

    @property
    @abstractmethod
    def model(self) -> ModelMixin: ...

    @abstractmethod
    def shapes(self) -> dict[str, torch.Size]:
        """Return the shape of each parameter that a LoRA may change, in the model's order."""

    @abstractmethod
    def apply(self, tensors: Mapping[str, LoraDeltas], terms: Terms) -> None:
        """Make these the only LoRAs on the layers."""

    @property
    def suits_peft(self) -> bool:
        """Whether peft can wrap its layers: they are in this process, and hold their own weights."""
        return False

    @property
    def peft_names(self) -> list[str]:
        return list(vars(self.model).get("peft_config", ()))

    @property
    def names(self) -> list[str]:
        return [*self.ledger.loras, *self.peft_names]

    @property
    def fused_names(self) -> set[str]:
        in_peft = (name for layer in self._peft_layers() for name in layer.merged_adapters)
        return {*self.ledger.fused, *in_peft}

    def is_for_peft(self, file: LoraFile) -> bool:
        """Whether peft is to load it: it has adapters here, or had some and the file is of its kind."""
        return bool(self.peft_names) or (has_had_peft_adapters(self.model) and file.is_in_diffusers_naming)

    def match(self, file: LoraFile, name: str | None, hotswap: bool) -> tuple[Lora, list[str]]:
        """Check that a LoRA can be loaded under this name. Return it, and its keys that have no target."""
        if hotswap:
            among(str(name), self.names)
            if name in self.ledger.fused:
                raise InputError(
                    f"The LoRA {name!r} is fused, and cannot be swapped; call unfuse_lora() first."
                )
        elif name in self.names:
            raise InputError(f"A LoRA named {name!r} is already loaded; choose another adapter_name.")
        deltas, unused = file.match(self.shapes())
        return Lora(deltas), unused

    def add(self, name: str, lora: Lora, hotswap: bool) -> list[str]:
        """Add a LoRA from `match`, as the only active one. Return those that this has turned off."""
        before, layers = self.ledger.active, layers_of(self.shapes())
        with self._changing() as ledger:
            if not hotswap:
                ledger.unfuse()
            ledger.add(name, lora, layers)
            if not hotswap:
                ledger.activate([name])
        return [] if hotswap else before

    def activate(self, names: Sequence[str], weights: Sequence[Any]) -> None:
        """Make these the active LoRAs. Some may be another expert's."""
        strengths = [strength_by_layer(weight) for weight in weights]
        with self._changing() as ledger:
            ledger.activate(names)
            for name, strength_at in zip(names, strengths, strict=True):
                ledger.set_strength(name, strength_at)
            self._in_peft("set_adapters", list(names), list(weights))

    def delete(self, names: Sequence[str], is_quiet: bool = False) -> None:
        """Remove these LoRAs. Some may be another expert's."""
        before = self.ledger.active
        with self._changing() as ledger:
            for name in names:
                ledger.delete(name)
            self._in_peft("delete_adapters", list(names))
        for name in (x for x in self.ledger.active if x not in before and not is_quiet):
            warn(f"The active LoRA was deleted, so {name!r} is now on, as in diffusers; see set_adapters().")

    def run_forward(self, arguments: Mapping[str, Any]) -> float:
        """Make the changes that a forward with these arguments makes in peft. Return its LoRA scale."""
        scale = float((arguments.get("attention_kwargs") or {}).get("scale", 1.0))
        if self.ledger.is_changed_by_forward(scale):
            with self._changing() as ledger:
                ledger.run_forward(scale)
        return scale

    def make_way(self, name: str) -> None:
        """Turn our LoRAs off for one that peft has just added, as peft does its own."""
        with self._changing() as ledger:
            ledger.unfuse()
            ledger.activate([name])

    @contextmanager
    def _changing(self) -> Iterator[LoraLedger]:
        """Yield a copy of the ledger, which replaces it once the layers follow it."""
        draft = copy.deepcopy(self.ledger)
        yield draft
        self.apply(draft.tensors(), draft.terms())
        self.ledger, left, draft.left_in_weights = draft, draft.left_in_weights, set()
        for name in sorted(left):
            warn(
                f"The LoRA {name!r} was unfused at another strength than it was fused at, so as in diffusers "
                "the difference stays in the weights; call unfuse_lora() before changing a strength."
            )

    def _peft_layers(self) -> list[Any]:
        """Return the layers that peft has put in the model. They outlast the deletion of their adapters."""
        return [layer for layer in self.model.modules() if hasattr(layer, "merged_adapters")]

    def _in_peft(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._stock(method, *args, **kwargs) if self.peft_names else None

    def _stock(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.model), method)(self.model, *args, **kwargs)

    # diffusers' methods.

    def load_lora_adapter(
        self,
        pretrained_model_name_or_path_or_dict: LoraSource,
        prefix: str | None = "transformer",
        hotswap: bool = False,
        **kwargs: Any,
    ) -> None:
        """Load a LoRA in any naming scheme. `prefix` matters only where the file's keys have it."""
        source, name = pretrained_model_name_or_path_or_dict, kwargs.get("adapter_name")
        file = read_lora(source, {key: x for key, x in kwargs.items() if key != "adapter_name"})
        # A stock pipeline that shares the model: its other LoRA methods look for peft's layers.
        pipeline = kwargs.get("_pipeline")
        if name not in self.ledger.loras and (self.is_for_peft(file) or (pipeline and self.suits_peft)):
            file.under(prefix).check_depth(dict(self.model.named_modules()))
            if name is None and self.ledger.loras:  # diffusers would count only peft's.
                kwargs["adapter_name"] = self.ledger.default_name(self.peft_names)
            self._stock("load_lora_adapter", source, prefix, hotswap, **kwargs)
            if self.peft_names and not hotswap:
                self.make_way(self.peft_names[-1])
            return
        file = file.under(prefix)
        lora, unused = self.match(file, name, hotswap)
        name = name or self.ledger.default_name()
        report_loaded(file, name, unused, self.add(name, lora, hotswap))
        if pipeline and not hotswap:
            warn(
                f"The LoRA {name!r} is applied by wan-sp, so this {type(pipeline).__name__} cannot list, "
                "weight or unfuse it; call those methods on the wan-sp pipeline, or on the transformer."
            )

    def save_lora_adapter(
        self,
        save_directory: str | os.PathLike[str],
        adapter_name: str = "default",
        upcast_before_saving: bool = False,
        safe_serialization: bool = True,
        weight_name: str | None = None,
    ) -> None:
        options = upcast_before_saving, safe_serialization, weight_name
        if lora := self.ledger.loras.get(adapter_name):
            write_lora(lora.deltas, save_directory, *options)
        else:
            self._stock("save_lora_adapter", save_directory, *among(adapter_name, self.names), *options)

    def add_adapter(self, adapter_config: Any, adapter_name: str = "default") -> None:
        """Have peft add a new adapter, to be trained."""
        if adapter_name in self.ledger.loras:
            raise InputError(f"A LoRA named {adapter_name!r} is already loaded; choose another adapter_name.")
        self._stock("add_adapter", adapter_config, adapter_name)
        self.make_way(adapter_name)

    def set_adapters(self, adapter_names: Names, weights: Any = None) -> None:
        names = listed(adapter_names)
        # A script may give both experts the names of both, and a stock pipeline does so with peft's.
        if self.ledger.loras and not set(names) & set(self.names):
            among(names, self.names)
        self.activate(names, one_for_each(names, weights))

    def set_adapter(self, adapter_name: Names) -> None:
        """Activate LoRAs at the strengths that they have."""
        names = among(adapter_name, self.names)
        with self._changing() as ledger:
            ledger.activate(names)
            self._in_peft("set_adapter", [name for name in names if name in self.peft_names])

    def active_adapters(self) -> list[str]:
        in_peft = listed(self._in_peft("active_adapters") or ())
        return [*self.ledger.active, *(name for name in in_peft if name in self.peft_names)]

    def delete_adapters(self, adapter_names: Names) -> None:
        report_unknown(adapter_names, self.names)
        self.delete(listed(adapter_names))

    def unload_lora(self) -> None:
        with self._changing() as ledger:
            ledger.unload()
            if self._peft_layers():
                self._stock("unload_lora")

    def enable_lora(self) -> None:
        with self._changing() as ledger:
            ledger.set_enabled(True)
            self._in_peft("enable_lora")

    def disable_lora(self) -> None:
        with self._changing() as ledger:
            ledger.set_enabled(False)
            self._in_peft("disable_lora")

    enable_adapters, disable_adapters = enable_lora, disable_lora

    def fuse_lora(
        self, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: Names | None = None
    ) -> None:
        """Behave as if the LoRAs were fused, in results and in `state_dict`. The weights stay as they are."""
        names = None if adapter_names is None else listed(adapter_names)
        for name in (self.ledger.active if names is None else names) if safe_fusing else ():
            by_parameter = self.ledger.loras[name].deltas.values() if name in self.ledger.loras else ()
            if not all(delta.is_finite for deltas in by_parameter for delta in deltas):
                raise InputError(f"The LoRA {name!r} holds NaN or infinity; download it again.")
        with self._changing() as ledger:
            ledger.fuse(names, _number(lora_scale))
            self._in_peft("fuse_lora", lora_scale, safe_fusing, names)

    def unfuse_lora(self) -> None:
        with self._changing() as ledger:
            ledger.unfuse()
            self._in_peft("unfuse_lora")


def report_loaded(file: LoraFile, name: str, unused: Sequence[str], turned_off: Sequence[str]) -> None:
    """Warn of what loading a LoRA has left out, or turned off."""
    if unused:
        warn(
            f"{file.title} has {len(unused)} keys with no target in this model, such as {unused[0]!r}; "
            "the rest are applied."
        )
    if turned_off:
        others = " and ".join(map(repr, turned_off))
        warn(
            f"As in diffusers, loading the LoRA {name!r} has turned {others} off; "
            f"call set_adapters({[*turned_off, name]}) to use them together."
        )


def report_unknown(adapter_names: Names, loaded: Sequence[str]) -> None:
    """Warn of names that diffusers would pass over in silence."""
    for name in (x for x in listed(adapter_names) if x not in loaded):
        warn(f"No LoRA named {name!r} is loaded; those loaded are {list(loaded)}.")
