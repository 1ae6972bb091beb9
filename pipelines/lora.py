"""A pipeline's LoRA methods, in place of the stock ones that need peft's layers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from wan_sp.models.loading.folders import EXPERTS, HUB_OPTIONS, experts_of
from wan_sp.models.patching import fetch_lora_file
from wan_sp.models.transformer.lora import Names, adapters_of, among, listed
from wan_sp.pipelines.options import check_names
from wan_sp.remote.transformer import BaseTransformerProxy
from wan_sp.sp_backend.errors import InputError, UnsupportedError

_WHERE = (*HUB_OPTIONS, "weight_name", "subfolder")


class LoraMethods:
    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: str | os.PathLike[str] | Mapping[str, Tensor],
        adapter_name: str | None = None,
        hotswap: bool = False,
        **kwargs: Any,
    ) -> None:
        """Load a Wan LoRA in any naming scheme, also onto quantized or streamed weights."""
        source = pretrained_model_name_or_path_or_dict
        check_names(kwargs, (*_WHERE, "load_into_transformer_2", "use_safetensors", "low_cpu_mem_usage"))
        name = EXPERTS[bool(kwargs.get("load_into_transformer_2"))]
        if (model := experts_of(self).get(name)) is None:
            raise InputError(f"This pipeline has no {name}; change load_into_transformer_2.")
        if hasattr(model, "peft_config"):
            super().load_lora_weights(source, adapter_name, hotswap, **kwargs)  # type: ignore[misc]
        else:
            found = source if isinstance(source, Mapping) else find_lora(source, kwargs)
            model.load_lora_adapter(found, hotswap=hotswap, adapter_name=adapter_name)

    def set_adapters(self, adapter_names: Names, adapter_weights: Any = None) -> None:
        """Activate these LoRAs. A weight is a number, or one for each expert: `{"transformer_2": 0.5}`."""
        names = self._loaded(adapter_names)
        weights = (
            adapter_weights if isinstance(adapter_weights, (list, tuple)) else [adapter_weights] * len(names)
        )
        by_expert = [x if isinstance(x, dict) else dict.fromkeys(EXPERTS, x) for x in weights]
        if len(weights) != len(names) or any(x.keys() - set(EXPERTS) for x in by_expert):
            raise InputError(f"{adapter_weights!r} are not strengths for {names}; give one number for each.")
        for expert, own in self.get_list_adapters().items():
            chosen = {name: x.get(expert) for name, x in zip(names, by_expert, strict=True) if name in own}
            getattr(self, expert).set_adapters(list(chosen), list(chosen.values()))

    def delete_adapters(self, adapter_names: Names) -> None:
        names = self._loaded(adapter_names)
        for expert, own in self.get_list_adapters().items():
            getattr(self, expert).delete_adapters([name for name in own if name in names])

    def unfuse_lora(self, components: Names = ("transformer",)) -> None:
        for name in listed(components):
            getattr(self, name).unfuse_lora()

    def get_list_adapters(self) -> dict[str, list[str]]:
        return {expert: names for expert, model in experts_of(self).items() if (names := _names_in(model))}

    def get_active_adapters(self) -> list[str]:
        active = (
            name for expert in self.get_list_adapters() for name in getattr(self, expert).active_adapters()
        )
        return list(dict.fromkeys(active))

    def set_lora_device(self, adapter_names: list[str], device: object) -> None:
        raise UnsupportedError("LoRAs stay on their ranks' devices; free one with delete_adapters().")

    def _loaded(self, adapter_names: Names) -> list[str]:
        known = sorted({name for names in self.get_list_adapters().values() for name in names})
        return among(adapter_names, known)


def _names_in(model: nn.Module) -> list[str]:
    if isinstance(model, BaseTransformerProxy):
        model.wait_until_loaded()
        return model.info.adapters if model.info else []
    return list(getattr(model, "peft_config", None) or adapters_of(model).names)


def find_lora(source: str | os.PathLike[str], options: Mapping[str, Any]) -> Path:
    """Return the local path of a LoRA that is given as a file, a folder or a hub id."""
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_file() or (path.suffix == ".safetensors" and not path.exists()):
        return path.absolute()
    where = {key: options[key] for key in _WHERE if key in options}
    try:
        return Path(fetch_lora_file(name, where.pop("weight_name", None), **where)).absolute()
    except (OSError, ValueError) as error:
        raise InputError(f"No LoRA was found in {name!r} ({error}); check it, and weight_name.") from error
