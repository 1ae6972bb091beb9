"""LoRAs on a transformer, behind diffusers' methods. The base weights are never changed.

A linear layer gets its changes as a side branch, so its weight may be quantised, or be streamed.
Any other parameter is replaced by a changed copy for the length of its layer's forward.
"""

import itertools
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wan_sp.pipelines.checkpoints.files import Stored, open_weights
from wan_sp.pipelines.checkpoints.lora import Change, Changes, match_lora
from wan_sp.pipelines.checkpoints.quantised import QuantisedLinear
from wan_sp.pipelines.kinds import blocks_of
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import InputError, UnsupportedError

METHODS = (
    *("load_lora_adapter", "set_adapters", "delete_adapters", "active_adapters", "enable_lora"),
    *("disable_lora", "fuse_lora", "unfuse_lora", "unload_lora"),
)
Names = str | Sequence[str]


@dataclass
class _Adapter:
    changes: Changes
    strength: float = 1.0
    is_active: bool = True


def adapters_of(model: nn.Module) -> "Adapters":
    """From the first call on, the model's LoRA methods are these."""
    if "_wan_sp_adapters" not in vars(model):
        adapters = Adapters(model)
        vars(model).update({name: getattr(adapters, name) for name in METHODS}, _wan_sp_adapters=adapters)
    return vars(model)["_wan_sp_adapters"]


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def among(adapter_names: Names, loaded: list[str]) -> list[str]:
    """As a list, if all of them are loaded."""
    for name in listed(adapter_names):
        if name not in loaded:
            raise InputError(f"No LoRA named {name!r} is loaded; choose from {loaded}.")
    return listed(adapter_names)


class Adapters:
    def __init__(self, model: WanTransformer3DModel) -> None:
        self._model = model
        self._loaded: dict[str, _Adapter] = {}
        self._fused: list[tuple[str, _Adapter]] = []  # They hold whatever else is switched off or removed.
        self._is_enabled = True
        self._scale = 1.0  # That of `attention_kwargs`, for one forward.
        self._hooks: list[RemovableHandle] = []
        self._originals: dict[str, Any] = {}

    @property
    def names(self) -> list[str]:
        return list(self._loaded)

    @property
    def strengths(self) -> list[float]:
        """Of those that are fused, and of those that are switched on."""
        active = [x for x in self._loaded.values() if self._is_enabled and x.is_active]
        return [adapter.strength for adapter in (*(x for _, x in self._fused), *active)]

    def size(self, device: torch.device | None = None) -> int:
        """In bytes: all, or those that are on `device`."""
        changes = (change for changes in self._all_changes() for change in changes)
        return sum(change.size for change in changes if device in (None, change.up.device))

    def leave_device(self) -> None:
        for changes in self._all_changes():
            changes[:] = [change.to(CPU) for change in changes]

    def put(self, name: str, changes: Changes) -> None:
        """Add or replace a LoRA that is already matched to the model."""
        self._loaded[name] = _Adapter(changes)
        self._hook()

    def _all(self) -> list[_Adapter]:
        return [*self._loaded.values(), *(adapter for _, adapter in self._fused)]

    def _all_changes(self) -> Iterator[list[Change]]:
        for by_name in {id(adapter.changes): adapter.changes for adapter in self._all()}.values():
            yield from by_name.values()

    # diffusers' methods.

    def load_lora_adapter(
        self,
        source: str | os.PathLike[str] | Mapping[str, Tensor],
        prefix: str | None = "transformer",
        hotswap: bool = False,
        *,
        adapter_name: str | None = None,
        low_cpu_mem_usage: bool = True,
    ) -> None:
        """`source` is a file or its tensors. Any `prefix` is found by itself, and memory is always low."""
        free = (name for n in itertools.count() if (name := f"default_{n}") not in self._loaded)
        name = adapter_name or next(free)
        if hotswap:
            among(name, self.names)
        elif name in self._loaded:
            raise InputError(f"A LoRA named {name!r} is already loaded; choose another adapter_name.")
        self._check_unfused()
        if isinstance(source, Mapping):
            title, stored = f"The LoRA {name!r}", Stored(Path(), dict(source))
        else:
            title, stored = repr(os.fspath(source)), open_weights(Path(source))
        changes, unused = match_lora(title, stored.tensors, stored.metadata, self._shapes())
        if unused and not (dist.is_initialized() and dist.get_rank()):
            warnings.warn(
                f"{title} has {len(unused)} keys with no target in this model, such as {unused[0]!r}; "
                "the rest are applied.",
                stacklevel=2,
            )
        self._loaded[name] = replace(self._loaded[name], changes=changes) if hotswap else _Adapter(changes)
        self._hook()

    def set_adapters(
        self, adapter_names: Names, weights: float | Sequence[float | None] | None = None
    ) -> None:
        names = among(adapter_names, self.names)
        strengths = list(weights) if isinstance(weights, Sequence) else [weights] * len(names)
        are_numbers = all(x is None or (isinstance(x, (int, float)) and math.isfinite(x)) for x in strengths)
        if len(strengths) != len(names) or not are_numbers:
            raise InputError(f"{weights!r} are not strengths for {names}; give one number for each.")
        for name, adapter in self._loaded.items():
            adapter.is_active = name in names
        for name, strength in zip(names, strengths, strict=True):
            self._loaded[name].strength = 1.0 if strength is None else strength

    def active_adapters(self) -> list[str]:
        return [name for name, adapter in self._loaded.items() if adapter.is_active]

    def delete_adapters(self, adapter_names: Names) -> None:
        for name in among(adapter_names, self.names):
            del self._loaded[name]
        self._hook()

    def unload_lora(self) -> None:
        self.delete_adapters(self.names)
        self._is_enabled = True

    def enable_lora(self) -> None:
        self._is_enabled = True

    def disable_lora(self) -> None:
        self._is_enabled = False

    def fuse_lora(
        self, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: Names | None = None
    ) -> None:
        """The result is that of fused weights, and so is `state_dict`, but the side branches stay."""
        for name in self.active_adapters() if adapter_names is None else among(adapter_names, self.names):
            adapter = self._loaded[name]
            dense = (change.dense() for changes in adapter.changes.values() for change in changes)
            if safe_fusing and not all(x.isfinite().all() for x in dense):
                raise InputError(f"The LoRA {name!r} holds NaN or infinity; download it again.")
            if not self._is_fused(name):
                self._fused.append((name, replace(adapter, strength=adapter.strength * lora_scale)))

    def unfuse_lora(self) -> None:
        """As in stock, one that was unloaded since it was fused stays."""
        loaded = [adapter.changes for adapter in self._loaded.values()]
        self._fused = [entry for entry in self._fused if not any(entry[1].changes is x for x in loaded)]

    # Applying them.

    def _check_unfused(self) -> None:
        if any(block.attn1.fused_projections for block in blocks_of(self._model)):
            raise UnsupportedError("A LoRA cannot reach fused projections; call unfuse_qkv_projections().")

    def _is_fused(self, name: str) -> bool:
        return any(adapter.changes is self._loaded[name].changes for _, adapter in self._fused)

    def _shapes(self) -> dict[str, torch.Size]:
        shapes = {name: x.shape for name, x in self._model.named_parameters()}
        for name, module in self._model.named_modules():
            if isinstance(module, QuantisedLinear):
                shapes[f"{name}.weight"] = torch.Size((module.out_features, module.in_features))
        return shapes

    def _hook(self) -> None:
        for handle in self._hooks:
            handle.remove()
        adapters = self._all()
        self._hooks = []
        if adapters:
            self._hooks.append(self._model.register_forward_pre_hook(self._read_scale, with_kwargs=True))
            self._hooks.append(self._model._register_state_dict_hook(self._add_fused))
        for name in sorted({name for adapter in adapters for name in adapter.changes}):
            layer = self._model.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, (nn.Linear, QuantisedLinear)):
                self._hooks.append(layer.register_forward_hook(partial(self._branch, name)))
            else:
                restore = partial(self._restore, name)
                self._hooks.append(layer.register_forward_pre_hook(partial(self._substitute, name)))
                self._hooks.append(layer.register_forward_hook(restore, prepend=True, always_call=True))
        if any(block._compiled_call_impl for block in self._model.blocks):
            torch.compiler.reset()  # Compiled code does not notice new hooks.

    def _in_force(self, name: str, device: torch.device) -> Iterator[tuple[Change, float]]:
        """The changes to one parameter, and their strengths. They move to the device at first use."""
        adapters = [(adapter, adapter.strength) for _, adapter in self._fused]
        for key, adapter in self._loaded.items():
            if self._is_enabled and adapter.is_active and not self._is_fused(key):
                adapters.append((adapter, adapter.strength * self._scale))
        for adapter, strength in adapters:
            changes = adapter.changes.get(name, [])
            if any(change.up.device != device for change in changes):
                changes[:] = [change.to(device) for change in changes]
            yield from ((change, strength) for change in changes)

    def _read_scale(self, model: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        self._check_unfused()
        self._scale = (kwargs.get("attention_kwargs") or {}).get("scale", 1.0)

    # Compiled, these hooks would be so anew for each block and strength, until torch gave up.

    @torch.compiler.disable
    def _branch(self, name: str, layer: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        (x,) = args
        for (up, down, scale), strength in self._in_force(name, x.device):
            extra = up.to(x.dtype)
            if not name.endswith(".bias"):
                extra = F.linear(x if down is None else F.linear(x, down.to(x.dtype)), extra)
            output = output.add_(extra, alpha=scale * strength)
        return output

    @torch.compiler.disable
    def _substitute(self, name: str, layer: nn.Module, args: object) -> None:
        parameters: Any = layer._parameters
        leaf = name.rpartition(".")[2]
        self._originals[name] = changed = original = parameters[leaf]
        for change, strength in self._in_force(name, original.device):
            changed = changed + strength * change.dense().view_as(original)
        parameters[leaf] = changed.to(original.dtype)

    @torch.compiler.disable
    def _restore(self, name: str, layer: nn.Module, args: object, output: object) -> None:
        if name in self._originals:
            layer._parameters[name.rpartition(".")[2]] = self._originals.pop(name)

    def _add_fused(self, model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
        for _, adapter in self._fused:
            for name, changes in adapter.changes.items():
                weight = state[prefix + name]
                extra = sum(change.dense().to(weight.device).view_as(weight) for change in changes)
                state[prefix + name] = (weight + adapter.strength * extra).to(weight.dtype)
