"""Find the file or folder of each large model of a pipeline, and load it on a rank."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import ModelMixin

from wan_sp.models.loading.checkpoint import Checkpoint, build, read_model
from wan_sp.models.loading.configs import check_sizes
from wan_sp.models.loading.folders import HUB_OPTIONS, PARALLEL_MODELS, components_in
from wan_sp.models.registry import TASKS, TRANSFORMERS, model_class_of
from wan_sp.models.transformer.weight_placement import Placement
from wan_sp.sp_backend.errors import InputError
from wan_sp.weights.files import read_json

_FOR_STOCK = ("use_safetensors", "low_cpu_mem_usage", "disable_mmap")
LOADING_OPTIONS = (
    *HUB_OPTIONS,
    *_FOR_STOCK,
    *("torch_dtype", "dtype", "variant", "device_map", "quantization_config", "trust_remote_code"),
)
"""The keywords of stock `from_pretrained` that we honour, or refuse with a reason."""


class Source(NamedTuple):
    """Where a model's weights are, and how to load them. It is small enough to send to workers."""

    model_cls: type[ModelMixin]
    path: Path
    dtype: torch.dtype = torch.float32
    hint: dict[str, Any] | None = None
    variant: str | None = None
    stock_options: dict[str, Any] | None = None
    """Set for a folder that only diffusers can load: pickled weights, or its own quantizers."""

    def read(self) -> Checkpoint:
        return read_model(self.model_cls, self.path, self.hint, self.variant)

    @torch.inference_mode(False)  # Its tensors could not be trained, nor show that they were written to.
    def load(self, device: torch.device) -> ModelMixin:
        if self.stock_options is None:
            return assemble(self.read(), self.dtype).to(device)
        options = {"torch_dtype": self.dtype, "variant": self.variant, **self.stock_options}
        return self.model_cls.from_pretrained(self.path, device_map={"": device}, **options)


def assemble(checkpoint: Checkpoint, dtype: torch.dtype | None) -> ModelMixin:
    """Build a model from its checkpoint. A transformer's blocks stay in their file until they are placed."""
    model, sources = build(checkpoint, dtype)
    if model_class_of(model):
        Placement(model, sources, checkpoint.stored)
    return model


def given_files(given: Mapping[str, Any]) -> dict[str, Path]:
    """Return the models that are passed as a file or folder rather than as an object."""
    paths = {name: given.get(name) for name in PARALLEL_MODELS}
    return {
        name: Path(x).expanduser().absolute()
        for name, x in paths.items()
        if isinstance(x, (str, os.PathLike))
    }


def find_sources(
    folder: Path,
    index: Mapping[str, Any],
    given: Mapping[str, Any],
    model_classes: Mapping[str, type[ModelMixin]],
) -> dict[str, Source]:
    """Return a checked `Source` for each of `model_classes` that is not passed as an object."""
    files = given_files(given)
    if "transformer_2" in files and given.get("boundary_ratio", index.get("boundary_ratio")) is None:
        raise InputError(
            "A second transformer was given, but this pipeline has one expert and would never use it; "
            "take the rest from a Wan 2.2 A14B model."
        )
    sources = {}
    for name in sorted((components_in(index) & model_classes.keys()) - given.keys() | files.keys()):
        own = folder / name
        config = read_json(own / "config.json") if (own / "config.json").exists() else {}
        source = Source(model_classes[name], files.get(name, own), _dtype(name, given), config)
        if name not in files:
            variant = given.get("variant")
            source = source._replace(variant=variant if any(own.glob(f"*.{variant}[.-]*")) else None)
            if "quantization_config" in config or not any(own.glob("*.safetensors")):
                source = source._replace(
                    stock_options={key: given[key] for key in _FOR_STOCK if key in given}
                )
        if source.stock_options is None:
            checkpoint = source.read()
            checkpoint.warn_of_unused()
            found = checkpoint.model_cls
        else:
            check_sizes(source.model_cls, config, repr(str(own)))
            found = TRANSFORMERS.get(index[name][1], source.model_cls)
        if found is not source.model_cls:
            raise InputError(
                f"{str(source.path)!r} is for {TASKS[found]}, not {TASKS[source.model_cls]}; "
                "use the pipeline that suits it."
            )
        sources[name] = source
    return sources


def _dtype(name: str, given: Mapping[str, Any]) -> torch.dtype:
    dtype = given.get("dtype") or given.get("torch_dtype") or torch.float32
    if isinstance(dtype, dict):
        dtype = dtype.get(name, dtype.get("default", torch.float32))
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"{dtype!r} is not a torch dtype; give one such as torch.bfloat16.")
    return dtype
