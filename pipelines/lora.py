"""A pipeline's LoRA methods, in place of the stock ones that need peft's layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from wan_sp.models.loading.folders import experts_of
from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.loading.lora_files import NOISE_OF_EXPERT, LoraFile, are_equal
from wan_sp.models.loading.lora_sources import LoraSource, read_lora
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.models.transformer.lora_methods import (
    LoraMethods,
    Names,
    among,
    listed,
    one_for_each,
    report_loaded,
    report_unknown,
    strength_by_layer,
    warn,
)
from wan_sp.remote.transformer import BaseTransformerProxy
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.torch_internals import unwrap_compiled


class PipelineLoraMethods:
    """Mixed into a stock Wan pipeline. Each method means what it means there."""

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: LoraSource,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **kwargs: Any,
    ) -> None:
        """Load a Wan LoRA in any naming scheme, also onto quantized or streamed weights.

        It goes to the expert that `load_into_transformer_2` chooses. Without that, a LoRA from our trainer
        goes to the expert that it was trained for. Of any other, keys under `transformer_2.` go to the second
        expert, and the rest to the first.
        """
        source, experts = pretrained_model_name_or_path_or_dict, self._lora_methods()
        choice = kwargs.pop("load_into_transformer_2", None)
        file = read_lora(source, kwargs)
        choice = self._choose_expert(file, choice)
        expert = EXPERTS[bool(choice)]
        if expert in experts and experts[expert].is_for_peft(file):
            stock = super().load_lora_weights  # type: ignore[misc]
            return stock(source, adapter_name, hotswap, load_into_transformer_2=bool(choice), **kwargs)
        is_shared_out = choice is None and EXPERTS[1] in experts.keys() & file.experts
        parts = {name: file.under(name) for name in (file.experts if is_shared_out else [expert])}
        if absent := parts.keys() - experts.keys():
            raise InputError(f"This pipeline has no {min(absent)}; change load_into_transformer_2.")
        if choice and len(file.experts) > 1 and not hotswap:
            _delete_implied(experts[expert], parts[expert], adapter_name)
        loras = {name: experts[name].match(part, adapter_name, hotswap) for name, part in parts.items()}
        adapter_name = adapter_name or max(experts[name].ledger.default_name() for name in parts)
        turned_off = []
        for name, (lora, _) in loras.items():
            turned_off += experts[name].add(adapter_name, replace(lora, is_implied=name != expert), hotswap)
        unused = [key for _, keys in loras.values() for key in keys]
        if choice is None:
            unused += sorted(file.tensors.keys() - {key for x in parts.values() for key in x.tensors})
        return report_loaded(file, adapter_name, unused, list(dict.fromkeys(turned_off)))

    def set_adapters(self, adapter_names: Names, adapter_weights: Any = None) -> None:
        """Activate these LoRAs. A weight is a number, or one for each expert: `{"transformer_2": 0.5}`."""
        if all(x.peft_names and not x.ledger.loras for x in self._lora_methods().values()):
            super().set_adapters(adapter_names, adapter_weights)  # type: ignore[misc]
            return
        names = among(adapter_names, self._lora_names())
        weights = one_for_each(names, adapter_weights)
        by_expert = [x if isinstance(x, Mapping) else dict.fromkeys(EXPERTS, x) for x in weights]
        for part, weight in (item for each in by_expert for item in each.items()):
            strength_by_layer(weight)  # Refuse a bad one before either expert is changed.
            if part not in EXPERTS:
                warn(f"The strength for {part!r} is not used: only {' and '.join(EXPERTS)} take LoRAs.")
        for expert, methods in self._lora_methods().items():
            methods.activate(names, [each.get(expert) for each in by_expert])

    def delete_adapters(self, adapter_names: Names) -> None:
        report_unknown(adapter_names, self._lora_names())
        for methods in self._lora_methods().values():
            methods.delete(listed(adapter_names))

    def unload_lora_weights(self) -> None:
        for methods in self._lora_methods().values():
            methods.unload_lora()

    def enable_lora(self) -> None:
        for methods in self._lora_methods().values():
            methods.enable_lora()

    def disable_lora(self) -> None:
        for methods in self._lora_methods().values():
            methods.disable_lora()

    def fuse_lora(
        self,
        components: Names = ("transformer",),
        lora_scale: float = 1.0,
        safe_fusing: bool = False,
        adapter_names: Names | None = None,
        **kwargs: Any,
    ) -> None:
        report_unknown(adapter_names or (), self._lora_names())
        for methods in self._lora_methods(components).values():
            methods.fuse_lora(lora_scale, safe_fusing, adapter_names)

    def unfuse_lora(self, components: Names = ("transformer",), **kwargs: Any) -> None:
        for methods in self._lora_methods(components).values():
            methods.unfuse_lora()

    @property
    def fused_loras(self) -> set[str]:
        return {name for methods in self._lora_methods().values() for name in methods.fused_names}

    @property
    def num_fused_loras(self) -> int:
        return len(self.fused_loras)

    def get_list_adapters(self) -> dict[str, list[str]]:
        return {expert: methods.names for expert, methods in self._lora_methods().items() if methods.names}

    def get_active_adapters(self) -> list[str]:
        """Return the LoRAs that are active on either expert. Stock asks only the last that has any."""
        active = (name for methods in self._lora_methods().values() for name in methods.active_adapters())
        return list(dict.fromkeys(active))

    def set_lora_device(self, adapter_names: list[str], device: object) -> None:
        """Move peft's adapters. Ours wait in host memory, and are on the device only while active."""
        super().set_lora_device(among(adapter_names, self._lora_names()), device)  # type: ignore[misc]

    def _choose_expert(self, file: LoraFile, choice: bool | None) -> bool | None:
        """Fill in or check `load_into_transformer_2`, for a LoRA that records its expert."""
        if not file.trained_for:
            return choice
        experts, noise = experts_of(self), NOISE_OF_EXPERT[file.trained_for]
        if EXPERTS[1] not in experts and getattr(self, "config", {}).get("boundary_ratio") is None:
            warn(
                f"{file.title} was trained for a {noise}-noise expert; this model has one transformer, "
                "so it is applied at every noise level."
            )
            return choice
        if choice is not None:
            file.check_expert(EXPERTS[bool(choice)], "leave load_into_transformer_2 out")
        if file.trained_for not in experts:
            raise InputError(
                f"{file.title} was trained for the {noise}-noise expert, which this pipeline lacks; "
                f"load it into a pipeline that has a {file.trained_for}."
            )
        return file.trained_for == EXPERTS[1]

    def _lora_methods(self, components: Names = EXPERTS) -> dict[str, LoraMethods]:
        """Return the LoRA methods of those of these experts that the pipeline has."""
        if not components or set(listed(components)) - set(EXPERTS):
            raise InputError(f"components={components!r} cannot have LoRAs; choose from {list(EXPERTS)}.")
        return {name: _methods_of(x) for name, x in experts_of(self).items() if name in listed(components)}

    def _lora_names(self) -> list[str]:
        return sorted({name for methods in self._lora_methods().values() for name in methods.names})


def _methods_of(model: nn.Module) -> LoraMethods:
    return model.loras if isinstance(model, BaseTransformerProxy) else adapters_of(unwrap_compiled(model))


def _delete_implied(methods: LoraMethods, file: LoraFile, new_name: str | None) -> None:
    """Take back the second expert's part of a file, for a script that loads the file once for each expert."""
    deltas, _ = file.match(methods.shapes())
    loras = methods.ledger.loras.items()
    copies = [name for name, lora in loras if lora.is_implied and are_equal(lora.deltas, deltas)]
    if copies and new_name not in set(methods.names) - set(copies):  # Or `match` is about to refuse the name.
        methods.delete(copies, is_quiet=True)
