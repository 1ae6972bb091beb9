"""Check a model's file from its header, and build the model."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import (
    AutoencoderKLWan,
    ModelMixin,
    WanAnimateTransformer3DModel,
    WanTransformer3DModel,
    WanVACETransformer3DModel,
)
from torch import Tensor, nn

from wan_sp.models.layers.formats import Format
from wan_sp.models.layers.fused import FP8
from wan_sp.models.layers.linear import BLOCK_SCALES, QuantizedLinear
from wan_sp.models.loading import configs, key_mapping
from wan_sp.models.loading.files import MappedStateDict, open_weights
from wan_sp.models.loading.folders import read_json
from wan_sp.models.loading.lora_files import is_lora
from wan_sp.models.loading.quantization import split_formats
from wan_sp.models.patching import stays_in_fp32
from wan_sp.models.registry import is_in_block
from wan_sp.sp_backend.errors import InputError, UnsupportedError

_LANDMARKS = {WanTransformer3DModel: "patch_embedding.weight", AutoencoderKLWan: "decoder.conv1.weight"}
_DIFFUSERS_VAE = "decoder.up_blocks.0.resnets.0.norm1.gamma"
_NOUNS = {WanTransformer3DModel: "transformer", AutoencoderKLWan: "VAE"}
_VARIANTS = {
    "vace_patch_embedding.weight": WanVACETransformer3DModel,
    "pose_patch_embedding.weight": WanAnimateTransformer3DModel,
}
_UNUSED = ".norm_added_q."  # Early conversions to diffusers hold it.


@dataclass
class Checkpoint:
    """A model's tensors under diffusers' names, memory-mapped and not yet read."""

    stored: MappedStateDict
    model_cls: type[ModelMixin]
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    formats: dict[str, Format]

    def dense(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a copy of a tensor in `dtype`, dequantized if need be."""
        if stored_as := self.formats.get(name):
            return stored_as.dequantize(self.tensors[name], torch.float32, stored_as.scales).to(dtype)
        return self.tensors[name].to(dtype, copy=True)

    def shape(self, name: str) -> torch.Size:
        data, stored_as = self.tensors[name], self.formats.get(name)
        return torch.Size(stored_as.shape(data)) if stored_as else data.shape

    @property
    def has_scales(self) -> bool:
        """Whether it is quantized by more than a cast."""
        return any(not each.is_cast for each in self.formats.values())

    def round_to(self, dtype: torch.dtype) -> None:
        """Store the weights in a narrower dtype, as ComfyUI does. Blocks' linear layers are cast when placed.

        It spares the patch embedding's convolution, and all linear layers of a file that has scales.
        """
        has_scales = self.has_scales
        linear = {name.removesuffix(".weight") for name in self.tensors if len(self.shape(name)) == 2}
        for name, data in self.tensors.items():
            layer, _, leaf = name.rpartition(".")
            stored_as = self.formats.get(name)
            is_spared = layer.endswith("patch_embedding") or (has_scales and layer in linear)
            is_other_fp8 = stored_as and stored_as.is_cast and stored_as.kind != dtype and dtype.itemsize == 1
            if is_spared or (stored_as and not is_other_fp8):
                continue
            data = data.view(stored_as.kind) if stored_as else data
            is_late = is_in_block(name) and layer in linear and leaf == "weight"
            self.tensors[name] = data if is_late else data.to(dtype)
            self.formats[name] = Format(dtype, allows_matmul=dtype == FP8)


def skeleton(model_cls: type[ModelMixin], config: Mapping[str, Any]) -> ModelMixin:
    """Build the model with its parameters on the meta device."""
    with init_empty_weights():
        return model_cls.from_config(dict(config))


def read_model(
    model_cls: type[ModelMixin], path: Path, hint: Mapping[str, Any] | None = None, variant: str | None = None
) -> Checkpoint:
    """Open and check a model's file or folder, without reading its weights.

    `hint` is the config of the model that this one replaces. A transformer's class follows from its tensors.
    """
    stored = open_weights(path, variant)
    model_cls = family = model_cls if model_cls is AutoencoderKLWan else WanTransformer3DModel
    prefix = _prefix(stored, model_cls)
    if prefix is None:
        other = next((noun for each, noun in _NOUNS.items() if _prefix(stored, each) is not None), None)
        found = "a LoRA" if is_lora(stored.tensors) else f"a Wan {other}" if other else "another architecture"
        as_lora = "load it with load_lora_weights, --lora or a LoRA node"
        remedy = as_lora if found == "a LoRA" else "check which file you gave"
        raise InputError(f"{stored.name} holds {found}, not a Wan {_NOUNS[model_cls]}; {remedy}.")

    tensors, formats = split_formats(stored)
    keys = [key.removeprefix(prefix) for key in tensors if key.startswith(prefix) and _UNUSED not in key]
    is_vae = model_cls is AutoencoderKLWan
    renamed = (
        key_mapping.vae_names(keys) if is_vae else {key: key_mapping.transformer_name(key) for key in keys}
    )
    tensors = {name: tensors[prefix + key] for key, name in renamed.items()}
    formats = {name: formats[prefix + key] for key, name in renamed.items() if prefix + key in formats}
    shapes = {name: formats[name].shape(x) if name in formats else x.shape for name, x in tensors.items()}

    model_cls = next((each for landmark, each in _VARIANTS.items() if landmark in shapes), model_cls)
    if any(name.startswith("face_adapter.fuser_blocks.") for name in shapes):
        raise UnsupportedError(
            f"{stored.name} holds Wan Animate under its original names, which wan-sp does not read; "
            "use its diffusers folder in Python, or the stock loader in ComfyUI."
        )

    beside = read_json(path / "config.json") if (path / "config.json").is_file() else {}
    try:
        infer = configs.vae_config if is_vae else configs.transformer_config
        hints = [*_notes(stored), beside, dict(hint or {})]
        config = beside if beside.get("_class_name") == model_cls.__name__ else infer(shapes, hints)
        wanted = skeleton(model_cls, config).state_dict()
    except (KeyError, IndexError, ValueError, ZeroDivisionError, RuntimeError) as error:
        raise _not_whole(stored, family, f"no config fits its shapes ({error!r})") from error
    if extra := shapes.keys() - wanted.keys():
        raise _not_whole(stored, family, f"it has {len(extra)} other tensors, such as {min(extra)!r}")
    for name, x in wanted.items():
        if name not in shapes or _without_ones(shapes[name]) != _without_ones(x.shape):
            raise _not_whole(stored, family, f"its {name!r} is missing or has the wrong shape")
        if name not in formats:
            tensors[name] = tensors[name].view(x.shape)
    return Checkpoint(stored, model_cls, config, tensors, formats)


def build(checkpoint: Checkpoint, dtype: torch.dtype | None) -> tuple[ModelMixin, dict[str, Tensor]]:
    """Build the model. Return it with the sources of its blocks' weights, which stay on the meta device.

    Linear layers stay quantized, but for those that stock keeps in fp32. With no `dtype`, each tensor
    keeps its own.
    """
    model = skeleton(checkpoint.model_cls, checkpoint.config)
    sources: dict[str, Tensor] = {}
    for name, parameter in list(model.named_parameters()):
        layer, _, leaf = name.rpartition(".")
        data, stored_as = checkpoint.tensors[name], checkpoint.formats.get(name)
        is_sensitive = stays_in_fp32(model, name)
        used = data.dtype if dtype is None else torch.float32 if is_sensitive else dtype
        owner = model.get_submodule(layer)
        in_block = is_in_block(name)
        if stored_as and isinstance(owner, nn.Linear) and leaf == "weight" and not is_sensitive:
            kept_as: Any = stored_as.kind if data.is_floating_point() else data.dtype
            kept = torch.empty_like(data, device="meta", dtype=kept_as) if in_block else data.clone()
            model.set_submodule(layer, QuantizedLinear(owner, kept, stored_as))
            if in_block:
                sources[name] = data
                if (blocks := stored_as.scales.blocks) is not None:
                    sources[f"{layer}.{BLOCK_SCALES}"] = blocks
        elif not in_block:
            setattr(owner, leaf, nn.Parameter(checkpoint.dense(name, used).view(parameter.shape)))
        else:
            setattr(owner, leaf, nn.Parameter(parameter.to(used)))
            sources[name] = checkpoint.dense(name, used).view(parameter.shape) if stored_as else data
    checkpoint.stored.drop_pages()
    model.register_to_config(_name_or_path=str(checkpoint.stored.path))
    return model.eval(), sources


def _prefix(stored: MappedStateDict, model_cls: type[ModelMixin]) -> str | None:
    prefix = key_mapping.prefix_of(stored.tensors, _LANDMARKS[model_cls])
    if model_cls is AutoencoderKLWan:
        return key_mapping.prefix_of(stored.tensors, _DIFFUSERS_VAE) if prefix is None else prefix
    tables = (f"{prefix}blocks.0.{name}" for name in ("modulation", "scale_shift_table"))
    return prefix if any(key in stored.tensors for key in tables) else None


def _notes(stored: MappedStateDict) -> Iterator[dict[str, Any]]:
    """Yield the config in the file's header, if any. ComfyUI lets it override the inferred one."""
    if "config" in stored.metadata:
        yield json.loads(stored.metadata["config"]).get("transformer", {})


def _without_ones(shape: Any) -> list[int]:
    """Drop dimensions of size one, as GGUF does with leading ones."""
    return [size for size in shape if size != 1]


def _not_whole(stored: MappedStateDict, model_cls: type[ModelMixin], why: str) -> InputError:
    return InputError(
        f"{stored.name} is not a Wan {_NOUNS[model_cls]} that we can run, since {why}; "
        "check that it is whole, and not a variant such as S2V."
    )
