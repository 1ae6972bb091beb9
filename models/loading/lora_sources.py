"""Find and read a LoRA that is given as a file, a folder, a hub id or a state dict, and write one."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from wan_sp.models.loading.folders import HUB_OPTIONS
from wan_sp.models.loading.lora_files import EXPERT_METADATA, NOISE_OF_EXPERT, LoraDeltas, LoraFile
from wan_sp.models.patching import fetch_lora_file
from wan_sp.sp_backend.atomic import atomic_save
from wan_sp.sp_backend.errors import InputError, UnsupportedError, suggest
from wan_sp.weights.files import open_weights, read_json
from wan_sp.weights.torch_files import split_key

LoraSource = str | os.PathLike[str] | Mapping[str, Tensor]

_WHERE = (*HUB_OPTIONS, "weight_name", "subfolder")
# A file's format is detected, memory use is always low, and no offloading hook is disturbed.
_OPTIONS = (*_WHERE, "metadata", "network_alphas", "use_safetensors", "low_cpu_mem_usage", "_pipeline")
_PEFT_WEIGHTS, _PEFT_CONFIG = "adapter_model", "adapter_config.json"
_HEADER_KEY = "lora_adapter_metadata"


def read_lora(source: LoraSource, options: Mapping[str, Any]) -> LoraFile:
    """Open a LoRA, with peft's config if it has one. `options` are the keywords of diffusers' loaders."""
    if unknown := [name for name in options if name not in _OPTIONS]:
        name = unknown[0]
        raise InputError(
            f"{name!r} is not an option of loading a LoRA; {suggest(name, _OPTIONS, 'leave it out.')}"
        )
    alphas = {key: torch.tensor(float(x)) for key, x in (options.get("network_alphas") or {}).items()}
    config = options.get("metadata") or {}
    if isinstance(source, Mapping):
        return LoraFile("The LoRA's state dict", {**source, **alphas}, config)
    path = find_lora(source, options)
    stored = open_weights(path)
    if stored.ggml_types:
        raise UnsupportedError(
            f"{stored.name} is a quantized LoRA, which we do not read; use its safetensors."
        )
    if _HEADER_KEY in stored.metadata:
        config = stored.json_metadata(_HEADER_KEY)
    elif path.stem == _PEFT_WEIGHTS:
        config = _peft_config(source, path, options) or config
    noise = stored.metadata.get(EXPERT_METADATA)
    trained_for = next((expert for expert, each in NOISE_OF_EXPERT.items() if each == noise), None)
    return LoraFile(stored.name, stored.tensors | alphas, config, trained_for)


def find_lora(source: str | os.PathLike[str], options: Mapping[str, Any]) -> Path:
    """Return the local path of a LoRA that is given as a file, a folder or a hub id."""
    name, path = os.fspath(source), Path(source).expanduser()
    if split_key(path)[0].is_file() or (path.suffix == ".safetensors" and not path.exists()):
        return path
    where = {key: options[key] for key in _WHERE if key in options}
    try:
        found = fetch_lora_file(str(path) if path.exists() else name, where.pop("weight_name", None), **where)
    except (OSError, ValueError, IndexError) as error:
        raise InputError(f"No LoRA was found in {name!r} ({error}); check it, and weight_name.") from error
    return Path(found)


def _peft_config(source: str | os.PathLike[str], weights: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Read the config that peft saves beside its weights. The alpha is only there."""
    file = weights.with_name(_PEFT_CONFIG)
    if not (file.exists() or Path(source).expanduser().exists()):  # It is still on the hub.
        beside = Path(options.get("weight_name") or weights.name).with_name(_PEFT_CONFIG)
        with contextlib.suppress(InputError):
            file = find_lora(source, {**options, "weight_name": beside.as_posix()})
    return read_json(file) if file.exists() else {}


def write_lora(
    deltas: LoraDeltas, folder: str | os.PathLike[str], upcast: bool, is_safe: bool, name: str | None
) -> None:
    """Write a LoRA as diffusers' `save_lora_adapter` does, with its alpha multiplied in."""
    tensors: dict[str, Tensor] = {}
    for parameter, each in deltas.items():
        layer, _, leaf = parameter.rpartition(".")
        for up, down, scale in each:
            up = up if scale == 1 else up.float() * scale
            if down is not None:
                tensors |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
            else:
                tensors[
                    f"{layer}.lora_B.bias" if leaf == "bias" else f"{parameter.removesuffix('.weight')}.diff"
                ] = up
    tensors = {key: (x.float() if upcast else x).contiguous() for key, x in tensors.items()}
    with atomic_save(folder, {}) as draft:
        if is_safe:
            save_file(tensors, draft / (name or "pytorch_lora_weights.safetensors"), {"format": "pt"})
        else:
            torch.save(tensors, draft / (name or "pytorch_lora_weights.bin"))
