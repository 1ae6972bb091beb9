"""Apply LoRAs to a transformer, behind diffusers' methods. The base weights are never changed.

Each layer that they change carries them, combined into one delta for each parameter. The lean block and
quantized layers merge that into a temporary copy of the weight. For any other caller, hooks apply it: to a
linear layer as a side branch, and to other layers as a changed copy for the length of their forward.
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
from diffusers import WanTransformer3DModel
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wan_sp.models.layers.deltas import ATTRIBUTE, CombinedDelta, LayerLoras, adapted, deltas_of
from wan_sp.models.layers.linear import QuantizedLinear
from wan_sp.models.loading.files import MappedStateDict, open_weights
from wan_sp.models.loading.lora_files import LoraDelta, LoraDeltas, match_lora
from wan_sp.models.registry import blocks_of, is_in_block
from wan_sp.models.state import state_of, update_state
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.torch_internals import is_compiled_in_place, parameter_dict, register_state_dict_hook

METHODS = (
    *("load_lora_adapter", "set_adapters", "delete_adapters", "active_adapters", "enable_lora"),
    *("disable_lora", "fuse_lora", "unfuse_lora", "unload_lora"),
)
Names = str | Sequence[str]


@dataclass
class _Adapter:
    changes: LoraDeltas
    strength: float = 1.0
    is_active: bool = True


class LoraCache:
    """The LoRA tensors that a worker was sent, by the caller's keys, so that none is sent twice.

    Active ones move to the device and back, so they are not also kept in `cached`.
    """

    def __init__(self) -> None:
        self.cached: dict[tuple[int, ...], LoraDelta] = {}
        self.active: LoraDeltas = {}
        self.keys: dict[str, list[tuple[int, ...]]] = {}  # Those of `active`, in the same order.


def adapters_of(model: nn.Module) -> "Adapters":
    """Return the model's `Adapters`. The first call also replaces its LoRA methods with theirs."""
    adapters = state_of(model).adapters
    if adapters is None:
        adapters = Adapters(model)
        vars(model).update({name: getattr(adapters, name) for name in METHODS})
        update_state(model, adapters=adapters)
    return adapters


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def among(adapter_names: Names, loaded: list[str]) -> list[str]:
    """Return the names as a list. Raises `InputError` if one is not loaded."""
    for name in listed(adapter_names):
        if name not in loaded:
            raise InputError(f"No LoRA named {name!r} is loaded; choose from {loaded}.")
    return listed(adapter_names)


class Adapters:
    """The LoRAs of one transformer, with the methods of diffusers' `PeftAdapterMixin`."""

    def __init__(self, model: WanTransformer3DModel) -> None:
        self._model = model
        self._loaded: dict[str, _Adapter] = {}
        self._fused: list[tuple[str, _Adapter]] = []  # They hold whatever else is switched off or removed.
        self._is_enabled = True
        self._scale = 1.0  # That of `attention_kwargs`, for one forward.
        self._hooks: list[RemovableHandle] = []
        self._layers: dict[nn.Module, LayerLoras] = {}
        self._originals: dict[nn.Module, dict[str, Any]] = {}
        self._like: tuple[torch.device, torch.dtype] | None = None  # Of the input of the latest forward.

    @property
    def names(self) -> list[str]:
        return list(self._loaded)

    @property
    def strengths(self) -> list[float]:
        """The strengths of the LoRAs that are fused or active."""
        active = [x for x in self._loaded.values() if self._is_enabled and x.is_active]
        return [adapter.strength for adapter in (*(x for _, x in self._fused), *active)]

    def size(self, device: torch.device | None = None) -> int:
        """Return the bytes of all the LoRAs, or of those on `device`."""
        is_there = device in (None, CPU) or any(loras.is_made for loras in self._layers.values())
        return sum(change.size for changes in self._all_changes() for change in changes) * is_there

    def leave_device(self) -> None:
        self._invalidate()

    def put(self, name: str, changes: LoraDeltas) -> None:
        """Add or replace a LoRA that is already matched to the model."""
        self._loaded[name] = _Adapter(changes)
        self._hook()

    def _all(self) -> list[_Adapter]:
        return [*self._loaded.values(), *(adapter for _, adapter in self._fused)]

    def _all_changes(self) -> Iterator[list[LoraDelta]]:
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
        """Load a LoRA from a file or a state dict. Its prefix is detected, and memory use is always low."""
        free = (name for n in itertools.count() if (name := f"default_{n}") not in self._loaded)
        name = adapter_name or next(free)
        if hotswap:
            among(name, self.names)
        elif name in self._loaded:
            raise InputError(f"A LoRA named {name!r} is already loaded; choose another adapter_name.")
        self._check_unfused()
        if isinstance(source, Mapping):
            title, stored = f"The LoRA {name!r}", MappedStateDict(Path(), dict(source))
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
        self._invalidate()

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
        self._invalidate()

    def disable_lora(self) -> None:
        self._is_enabled = False
        self._invalidate()

    def fuse_lora(
        self, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: Names | None = None
    ) -> None:
        """Behave as if the LoRAs were fused, in results and in `state_dict`. The weights stay as they are."""
        for name in self.active_adapters() if adapter_names is None else among(adapter_names, self.names):
            adapter = self._loaded[name]
            dense = (change.dense() for changes in adapter.changes.values() for change in changes)
            if safe_fusing and not all(x.isfinite().all() for x in dense):
                raise InputError(f"The LoRA {name!r} holds NaN or infinity; download it again.")
            if not self._is_fused(name):
                self._fused.append((name, replace(adapter, strength=adapter.strength * lora_scale)))
                self._invalidate()

    def unfuse_lora(self) -> None:
        """Undo `fuse_lora`. As in stock, a LoRA that was unloaded since it was fused stays."""
        loaded = [adapter.changes for adapter in self._loaded.values()]
        self._fused = [entry for entry in self._fused if not any(entry[1].changes is x for x in loaded)]
        self._invalidate()

    # Applying them.

    def _check_unfused(self) -> None:
        if any(block.attn1.fused_projections for block in blocks_of(self._model)):
            raise UnsupportedError("A LoRA cannot reach fused projections; call unfuse_qkv_projections().")

    def _is_fused(self, name: str) -> bool:
        return any(adapter.changes is self._loaded[name].changes for _, adapter in self._fused)

    def _shapes(self) -> dict[str, torch.Size]:
        shapes = {name: x.shape for name, x in self._model.named_parameters()}
        for name, module in self._model.named_modules():
            if isinstance(module, QuantizedLinear):
                shapes[f"{name}.weight"] = torch.Size((module.out_features, module.in_features))
        return shapes

    def _hook(self) -> None:
        for handle in self._hooks:
            handle.remove()
        for layer in self._layers:
            del vars(layer)[ATTRIBUTE]
        adapters = self._all()
        self._hooks, self._layers = [], {}
        if adapters:
            self._hooks.append(self._model.register_forward_pre_hook(self._read_arguments, with_kwargs=True))
            self._hooks.append(register_state_dict_hook(self._model, self._add_fused))
        parameters = sorted({name.rpartition(".")[::2] for adapter in adapters for name in adapter.changes})
        for name, of_layer in itertools.groupby(parameters, lambda parameter: parameter[0]):
            layer, leaves = self._model.get_submodule(name), [leaf for _, leaf in of_layer]
            loras = vars(layer)[ATTRIBUTE] = self._layers[layer] = LayerLoras(
                partial(self._combine, name, leaves)
            )
            hooks = self._hook_layer(layer)
            loras.hooks = len(hooks)
            self._hooks += hooks
        for block in blocks_of(self._model) if adapters else ():
            own = [self._layers[layer] for layer in block.modules() if layer in self._layers]
            self._hooks.append(block.register_forward_pre_hook(partial(_make_deltas, own)))
        if any(is_compiled_in_place(block) for block in self._model.blocks):
            torch.compiler.reset()  # Compiled code does not notice new hooks.

    def _hook_layer(self, layer: nn.Module) -> list[RemovableHandle]:
        if isinstance(layer, QuantizedLinear):
            return []
        if isinstance(layer, nn.Linear):
            return [layer.register_forward_hook(_add_branch)]
        return [
            layer.register_forward_pre_hook(self._substitute),
            layer.register_forward_hook(self._restore, prepend=True, always_call=True),
        ]

    def _invalidate(self) -> None:
        """Drop the combined deltas, so that they are rebuilt from the active LoRAs at the next use."""
        for loras in self._layers.values():
            loras.invalidate()

    def _combine(self, layer: str, leaves: Sequence[str]) -> dict[str, CombinedDelta]:
        """Combine a layer's active LoRAs on the device. The LoRAs themselves stay in host memory."""
        active = [(adapter, adapter.strength) for _, adapter in self._fused]
        for key, adapter in self._loaded.items():
            if self._is_enabled and adapter.is_active and not self._is_fused(key):
                active.append((adapter, adapter.strength * self._scale))
        device, dtype = self._like or (CPU, torch.float32)
        deltas = {}
        for leaf in leaves:
            name = f"{layer}.{leaf}".removeprefix(".")
            if terms := [
                (x, strength) for adapter, strength in active for x in adapter.changes.get(name, ())
            ]:
                deltas[leaf] = CombinedDelta.of(terms, device, dtype if is_in_block(name) else torch.float32)
        return deltas

    @torch.compiler.disable
    def _read_arguments(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._check_unfused()
        x = args[0] if args else kwargs["hidden_states"]
        wanted = (x.device, x.dtype), (kwargs.get("attention_kwargs") or {}).get("scale", 1.0)
        if wanted != (self._like, self._scale):
            self._like, self._scale = wanted
            self._invalidate()

    # Not compiled: they change the layer, so each block would recompile until Dynamo's limit.

    @torch.compiler.disable
    def _substitute(self, layer: nn.Module, args: object) -> None:
        parameters = parameter_dict(layer)
        changed = {leaf: adapted(layer, leaf) for leaf in deltas_of(layer)}
        self._originals[layer] = {leaf: parameters[leaf] for leaf in changed}
        parameters.update(changed)

    @torch.compiler.disable
    def _restore(self, layer: nn.Module, args: object, output: object) -> None:
        parameter_dict(layer).update(self._originals.pop(layer, {}))

    def _add_fused(self, model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
        for _, adapter in self._fused:
            for name, changes in adapter.changes.items():
                weight = state[prefix + name]
                extra = sum(change.dense().to(weight.device).view_as(weight) for change in changes)
                state[prefix + name] = (weight + adapter.strength * extra).to(weight.dtype)


@torch.compiler.disable
def _make_deltas(layers: Sequence[LayerLoras], *hook_args: object) -> None:
    """Build a block's deltas before it runs. A compiled block would otherwise be compiled twice."""
    for loras in layers:
        _ = loras.deltas


def _add_branch(layer: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    deltas, output = deltas_of(layer), output.contiguous()
    if "weight" in deltas:
        deltas["weight"].add_product(output, args[0])
    if "bias" in deltas and (difference := deltas["bias"].dense) is not None:
        output.add_(difference.to(output.device))
    return output
