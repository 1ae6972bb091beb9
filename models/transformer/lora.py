"""Apply LoRAs to a transformer's layers. The base weights are never changed.

Each layer that they change carries them, combined into one delta for each parameter. The lean block and
quantized layers merge that into a temporary copy of the weight. For any other caller, hooks apply it: to a
linear layer as a side branch, and to other layers as a changed copy for the length of their forward.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wan_sp.models.layers.deltas import ATTRIBUTE, CombinedDelta, LayerLoras, adapted, deltas_of
from wan_sp.models.layers.linear import QuantizedLinear
from wan_sp.models.loading.lora_files import LoraDelta, LoraDeltas
from wan_sp.models.registry import blocks_of, is_in_block
from wan_sp.models.state import state_of, update_state
from wan_sp.models.transformer.lora_ledger import Term, Terms
from wan_sp.models.transformer.lora_methods import METHODS, LoraMethods
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.torch_internals import is_compiled_in_place, parameter_dict, register_state_dict_hook


def adapters_of(model: nn.Module) -> "Adapters":
    """Return the model's `Adapters`. The first call also replaces its LoRA methods with theirs."""
    adapters = state_of(model).adapters
    if adapters is None:
        adapters = Adapters(model)
        vars(model).update({name: getattr(adapters, name) for name in METHODS})
        update_state(model, adapters=adapters)
    return adapters


def remove_adapters(model: nn.Module) -> None:
    """Give the model its stock LoRA methods back, unless it has LoRAs that only ours know of."""
    if (adapters := state_of(model).adapters) and not adapters.size():
        for name in METHODS:
            vars(model).pop(name, None)
        update_state(model, adapters=None)


class Adapters(LoraMethods):
    """The LoRAs on the layers of one transformer."""

    def __init__(self, model: WanTransformer3DModel) -> None:
        super().__init__()
        self.received: dict[str, LoraDeltas] = {}
        """In a worker, the LoRAs that the caller has sent, by key. The caller keeps the ledger."""
        self._model = model
        self._tensors: Mapping[str, LoraDeltas] = {}
        self._terms: Terms = {}
        self._scale = 1.0  # That of `attention_kwargs`, for one forward.
        self._hooks: list[RemovableHandle] = []
        self._layers: dict[nn.Module, LayerLoras] = {}
        self._names: dict[nn.Module, str] = {}  # As the layers were called before peft wrapped any.
        self._originals: dict[nn.Module, dict[str, Any]] = {}
        self._like: tuple[torch.device, torch.dtype] | None = None  # Of the input of the latest forward.

    @property
    def model(self) -> WanTransformer3DModel:
        return self._model

    @property
    def suits_peft(self) -> bool:
        return state_of(self._model).placement is None

    @property
    def strengths(self) -> list[float]:
        """The strengths of the LoRAs that are fused or active, each once."""
        return list(dict.fromkeys(term.strength for terms in self._terms.values() for term in terms))

    def size(self, device: torch.device | None = None) -> int:
        """Return the bytes of all the LoRAs, or of those on `device`."""
        is_there = device in (None, CPU) or any(loras.is_made for loras in self._layers.values())
        return sum(delta.size for delta in self.all_deltas()) * is_there

    def all_deltas(self) -> Iterator[LoraDelta]:
        return (delta for lora in self._tensors.values() for each in lora.values() for delta in each)

    def leave_device(self) -> None:
        self._invalidate()

    def shapes(self) -> dict[str, torch.Size]:
        self._check_unfused()
        shapes: dict[str, torch.Size] = {}
        for name, layer in self._own_layers().items():
            shapes |= {key: x.shape for key, x in layer.named_parameters(name, recurse=False)}
            if isinstance(layer, QuantizedLinear):
                shapes[f"{name}.weight"] = torch.Size((layer.out_features, layer.in_features))
        return shapes

    def apply(self, tensors: Mapping[str, LoraDeltas], terms: Terms) -> None:
        are_same = tensors.keys() == self._tensors.keys()
        self._tensors, self._terms = tensors, terms
        if are_same:
            self._invalidate()
        else:
            self._hook()

    def _check_unfused(self) -> None:
        if any(block.attn1.fused_projections for block in blocks_of(self._model)):
            raise UnsupportedError("A LoRA cannot reach fused projections; call unfuse_qkv_projections().")

    def _own_layers(self) -> dict[str, nn.Module]:
        """Return the model's layers by their stock names. One that peft has wrapped replaces its wrapper."""
        return {name.removesuffix(".base_layer"): layer for name, layer in self._model.named_modules()}

    def _hook(self) -> None:
        for handle in self._hooks:
            handle.remove()
        for layer in self._layers:
            del vars(layer)[ATTRIBUTE]
        self._hooks, self._layers, self._names = [], {}, {}
        if self._tensors:
            self._hooks.append(self._model.register_forward_pre_hook(self._read_arguments, with_kwargs=True))
            self._hooks.append(register_state_dict_hook(self._model, self._add_fused))
        layers = self._own_layers()
        parameters = sorted({name.rpartition(".")[::2] for lora in self._tensors.values() for name in lora})
        for name, of_layer in itertools.groupby(parameters, lambda parameter: parameter[0]):
            layer, leaves = layers[name], [leaf for _, leaf in of_layer]
            loras = LayerLoras(partial(self._combine, name, leaves))
            vars(layer)[ATTRIBUTE], self._layers[layer], self._names[layer] = loras, loras, name
            hooks = self._hook_layer(layer)
            loras.hooks = len(hooks)
            self._hooks += hooks
        for block in blocks_of(self._model) if self._tensors else ():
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
        device, dtype = self._like or (CPU, torch.float32)
        deltas = {}
        for leaf in leaves:
            terms = self._terms_of(layer, leaf)
            if scaled := [(x, term.strength * (1 if term.is_fused else self._scale)) for x, term in terms]:
                deltas[leaf] = CombinedDelta.of(
                    scaled, device, dtype if is_in_block(layer) else torch.float32
                )
        return deltas

    def _terms_of(self, layer: str, leaf: str) -> list[tuple[LoraDelta, Term]]:
        name = f"{layer}.{leaf}".removeprefix(".")
        return [
            (x, term) for term in self._terms.get(layer, ()) for x in self._tensors[term.key].get(name, ())
        ]

    @torch.compiler.disable
    def _read_arguments(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._check_unfused()
        x = args[0] if args else kwargs["hidden_states"]
        wanted = (x.device, x.dtype), self.run_forward(kwargs)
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
        for name, layer in model.named_modules():
            for leaf in parameter_dict(layer) if layer in self._names else ():
                key = prefix + f"{name}.{leaf}".removeprefix(".")
                terms = self._terms_of(self._names[layer], leaf)
                if extra := [x.dense().flatten() * term.strength for x, term in terms if term.is_fused]:
                    weight, total = state[key], torch.stack(extra).sum(0)
                    state[key] = (weight + total.to(weight.device).view_as(weight)).to(weight.dtype)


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
