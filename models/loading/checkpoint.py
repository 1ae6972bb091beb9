"""Check a model's file from its header, and build the model."""

import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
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
from wan_sp.models.layers.linear import BLOCK_SCALES, QuantizedLinear
from wan_sp.models.loading import configs, diagnosis, key_mapping
from wan_sp.models.loading.file_kinds import Kind, checked_prefix
from wan_sp.models.loading.quantization import split_formats
from wan_sp.models.patching import stays_in_fp32
from wan_sp.models.registry import is_in_block
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.mesh import launched_world_size
from wan_sp.sp_backend.torch_build import is_world_initialized
from wan_sp.weights.files import MappedStateDict, open_weights, read_json

_VARIANTS = {
    "vace_patch_embedding.weight": WanVACETransformer3DModel,
    "pose_patch_embedding.weight": WanAnimateTransformer3DModel,
}
_OBSOLETE = ".norm_added_q."  # Early conversions to diffusers hold it, and stock drops it silently.


@dataclass
class Checkpoint:
    """A model's tensors under diffusers' names, memory-mapped and not yet read."""

    stored: MappedStateDict
    model_cls: type[ModelMixin]
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    formats: dict[str, Format]
    unused: tuple[str, ...] = ()
    """The keys in the file that the model has no use for."""

    def warn_of_unused(self) -> None:
        """Warn of the unused tensors, on rank 0 only. Call it in the user's process, not in workers."""
        is_launched = launched_world_size() is not None
        rank = dist.get_rank() if is_world_initialized() else int(os.environ["RANK"]) if is_launched else 0
        if self.unused and rank == 0:
            warnings.warn(
                f"The model has no use for {len(self.unused)} of the tensors in {self.stored.name}, such as "
                f"{self.unused[0]!r}; they are ignored, as is any feature that they were trained for.",
                stacklevel=2,
            )

    def dense(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a copy of a tensor in `dtype`, dequantized if need be."""
        if stored_as := self.formats.get(name):
            return stored_as.dequantize(self.tensors[name], torch.float32, stored_as.scales).to(dtype)
        return self.tensors[name].to(dtype, copy=True)

    def shape(self, name: str) -> torch.Size:
        data, stored_as = self.tensors[name], self.formats.get(name)
        return torch.Size(stored_as.shape(data)) if stored_as else data.shape


def skeleton(model_cls: type[ModelMixin], config: Mapping[str, Any]) -> ModelMixin:
    """Build the model with its parameters on the meta device."""
    configs.check_sizes(model_cls, config, f"The config of this {model_cls.__name__}")
    with init_empty_weights():
        return model_cls.from_config(dict(config))


def read_model(
    model_cls: type[ModelMixin], path: Path, hint: Mapping[str, Any] | None = None, variant: str | None = None
) -> Checkpoint:
    """Open and check a model's file or folder, without reading its weights.

    `hint` is the config of the model that this one replaces. A transformer's class follows from its tensors.
    """
    stored = open_weights(path, variant)
    is_vae = model_cls is AutoencoderKLWan
    model_cls = model_cls if is_vae else WanTransformer3DModel
    prefix = checked_prefix(stored, _kind_of(model_cls))
    in_file, formats = split_formats(stored, prefix)
    keys = [key.removeprefix(prefix) for key in in_file if key.startswith(prefix) and _OBSOLETE not in key]
    renamed = (
        key_mapping.vae_names(keys) if is_vae else {key: key_mapping.transformer_name(key) for key in keys}
    )
    key_of = {name: prefix + key for key, name in renamed.items()}
    shapes = {
        name: formats[key].shape(in_file[key]) if key in formats else tuple(in_file[key].shape)
        for name, key in key_of.items()
    }
    if not is_vae:
        _check_variant(stored, keys, shapes)
        model_cls = next((each for landmark, each in _VARIANTS.items() if landmark in shapes), model_cls)

    config, model = _fit_config(stored, model_cls, shapes, hint)
    wanted = model.state_dict()
    for name in sorted(shapes.keys() - wanted.keys()):
        if why := diagnosis.why_needed(model, name):
            raise _not_whole(stored, model_cls, f"it has {why}, such as {key_of[name]!r}")
    tensors = {}
    for name, x in wanted.items():
        if name not in shapes or _without_ones(shapes[name]) != _without_ones(x.shape):
            raise _not_whole(stored, model_cls, f"its {name!r} is missing or has the wrong shape")
        data = in_file.pop(key_of[name])
        tensors[name] = data if key_of[name] in formats else data.view(x.shape)
    formats = {name: formats[key_of[name]] for name in wanted if key_of[name] in formats}
    unused = tuple(sorted(key for key in in_file if _OBSOLETE not in key))
    return Checkpoint(stored, model_cls, config, tensors, formats, unused)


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
            kept = torch.empty_like(data, device="meta") if in_block else data.clone()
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


def _check_variant(stored: MappedStateDict, keys: Collection[str], shapes: configs.Shapes) -> None:
    """Refuse a transformer that has layers of its own, or another kind of patch embedding."""
    variant = diagnosis.variant_in(keys)
    if variant == "Animate":
        raise UnsupportedError(
            f"{stored.name} holds Wan Animate under its original names, which wan-sp does not read; "
            "use its diffusers folder in Python, or the stock loader in ComfyUI."
        )
    if variant:
        raise UnsupportedError(
            f"{stored.name} is a variant of Wan ({variant}) whose own layers wan-sp does not run; "
            "use its authors' code, or the stock loader in ComfyUI."
        )
    if len(shape := shapes["patch_embedding.weight"]) != 5:
        raise diagnosis.flat_patch_embedding(stored.name, shape)


def _fit_config(
    stored: MappedStateDict,
    model_cls: type[ModelMixin],
    shapes: configs.Shapes,
    hint: Mapping[str, Any] | None,
) -> tuple[dict[str, Any], ModelMixin]:
    """Return the config that comes with the file or follows from it, and its model on the meta device."""
    is_vae, file = model_cls is AutoencoderKLWan, stored.path / "config.json"
    # ComfyUI lets the config in a transformer's header override the inferred one.
    in_header = {} if is_vae else stored.json_metadata("config", "transformer")
    beside = read_json(file) if file.is_file() else {}
    for own in (in_header, beside):
        configs.check_sizes(model_cls, own, stored.name)
    try:
        infer = configs.vae_config if is_vae else configs.transformer_config
        is_given = beside.get("_class_name") == model_cls.__name__
        config = beside if is_given else infer(shapes, [in_header, beside, dict(hint or {})])
        configs.check_sizes(model_cls, config, stored.name)
        with torch.device("meta"):  # Buffers too, since the sizes are not yet known to fit the file.
            model = model_cls.from_config(dict(config))
    except InputError:
        raise
    except KeyError as error:
        raise _not_whole(stored, model_cls, f"its {error} is missing") from error
    except (IndexError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise _not_whole(stored, model_cls, f"its config does not fit its shapes ({error})") from error
    for own in () if is_vae else (in_header, beside):
        if (said := own.get("num_layers", len(model.blocks))) != len(model.blocks):
            raise _not_whole(
                stored, model_cls, f"it has {len(model.blocks)} blocks, but its config says {said!r}"
            )
    return config, model


def _kind_of(model_cls: type[ModelMixin]) -> Kind:
    return "VAE" if model_cls is AutoencoderKLWan else "transformer"


def _without_ones(shape: Any) -> list[int]:
    """Drop dimensions of size one, as GGUF does with leading ones."""
    return [size for size in shape if size != 1]


def _not_whole(stored: MappedStateDict, model_cls: type[ModelMixin], why: str) -> InputError:
    return InputError(
        f"{stored.name} is not a Wan {_kind_of(model_cls)} that we can run, since {why}; "
        "check that it is whole, and that any config with it is its own."
    )
