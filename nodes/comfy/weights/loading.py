"""Load a model with ComfyUI's own loaders, leaving its weights in host memory."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import comfy.model_base
import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import comfy.utils
import folder_paths
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import QUANTIZATION_SUFFIX
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.weights.files import MappedStateDict

WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": FP8},
    "fp8_e4m3fn_fast": {"dtype": FP8, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
"""The model options for each choice of the stock loader's `weight_dtype`."""


T = TypeVar("T")
LazyCast = Callable[[Tensor, torch.dtype], Tensor]
"""Returns a tensor in another dtype without copying it."""


class Dtypes(NamedTuple):
    """What ComfyUI chose for a model, by its flags and its GPU."""

    weights: torch.dtype
    cast: torch.dtype | None

    @classmethod
    def of(cls, patcher: Patcher) -> "Dtypes":
        config = patcher.model.model_config
        return cls(config.unet_config["dtype"], config.manual_cast_dtype)


def load_state_dict(tensors: dict[str, Tensor], options: Mapping[str, Any], metadata: Any = None) -> Any:
    """Return a patcher as the stock loader would, or None if ComfyUI does not know the model."""
    return comfy.sd.load_diffusion_model_state_dict(tensors, dict(options), metadata=metadata)


def copy_by_stock_loader(patcher: Patcher, path: Path, options: Mapping[str, Any]) -> None:
    """Have a node that copies this patcher's model, as for training, get it from the stock loader."""
    load = partial(comfy.sd.load_diffusion_model, disable_dynamic=True)  # As the patcher is not dynamic.
    patcher.cached_patcher_init = load, (str(path), dict(options))


@contextmanager
def loading_on_host(open_file: Callable[[Path], MappedStateDict], dtypes: Dtypes | None) -> Iterator[None]:
    """Have ComfyUI's loaders read files with `open_file`, use `dtypes`, and leave the GPU alone."""

    def load_torch_file(
        path: str, safe_load: bool = False, device: Any = None, return_metadata: bool = False
    ) -> Any:
        stored = open_file(Path(path))
        return (dict(stored.tensors), dict(stored.metadata)) if return_metadata else dict(stored.tensors)

    answers: dict[str, Any] = {"unet_offload_device": CPU, "unet_inital_load_device": CPU}
    if dtypes:  # A worker's GPU may be of another kind.
        answers |= {"unet_dtype": dtypes.weights, "unet_manual_cast": dtypes.cast}
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch_attr(management, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(patch_attr(comfy.utils, "load_torch_file", load_torch_file))
        patchers = comfy.model_patcher
        stack.enter_context(patch_attr(patchers, "CoreModelPatcher", patchers.ModelPatcher))
        yield


@contextmanager
def assigning_weights(lazy_cast: LazyCast) -> Iterator[None]:
    """Have new models take their state dict's tensors as they are. Those that it lacks are on "meta"."""
    base = comfy.model_base.BaseModel
    build, load = base.__init__, base.load_model_weights

    def assign(model: Any, tensors: dict[str, Tensor], unet_prefix: str = "", assign: bool = False) -> Any:
        _defer_casts(model.diffusion_model, tensors, unet_prefix, lazy_cast)
        return load(model, tensors, unet_prefix, assign=True)

    base.__init__, base.load_model_weights = init_empty_weights(include_buffers=False)(build), assign
    try:
        yield
    finally:
        base.__init__, base.load_model_weights = build, load


def _defer_casts(model: nn.Module, tensors: dict[str, Tensor], prefix: str, lazy_cast: LazyCast) -> None:
    """Keep the plain matrices of a quantized file mapped. Their layers would each cast a copy."""
    for name, layer in model.named_modules():
        x, options = tensors.get(key := f"{prefix}{name}.weight"), getattr(layer, "factory_kwargs", None)
        is_plain = type(x) is Tensor and f"{prefix}{name}{QUANTIZATION_SUFFIX}" not in tensors
        if x is not None and is_plain and options and x.dtype != options["dtype"]:
            tensors[key] = lazy_cast(x, options["dtype"])


def gguf_files() -> list[Path]:
    folders = map(Path, folder_paths.get_folder_paths("diffusion_models"))
    found = ((x, folder_paths.recursive_search(str(x), [".git"])[0]) for x in folders)
    return [folder / name for folder, names in found for name in names if name.lower().endswith(".gguf")]


def uses_dynamic_vram() -> bool:
    """Whether the stock loader would use dynamic VRAM, which is its default on NVIDIA GPUs."""
    return comfy.model_patcher.CoreModelPatcher is not comfy.model_patcher.ModelPatcher


def leave_dynamic_vram(patcher: Patcher) -> None:
    """Take a patcher that is about to change its class off its model's list of dynamic ones.

    The last to leave that list unpins the model's host memory. If that is freed while still pinned, later
    copies from the same addresses give the GPU the old bytes.
    """
    getattr(patcher.model, "dynamic_patchers", set()).discard(id(patcher))


def is_read_only(x: Tensor) -> bool:
    """Whether it lies in dynamic VRAM's mapping of a file, which cannot be written to."""
    return hasattr(x.untyped_storage(), "_comfy_tensor_mmap_refs")


class Attachment(Generic[T]):
    """A value of ours that a patcher carries under `key`, and passes on to its clones."""

    def __init__(self, key: str) -> None:
        self._key = key

    def get(self, patcher: Patcher) -> T | None:
        return patcher.get_attachment(self._key)

    def set(self, patcher: Patcher, value: T) -> None:
        patcher.set_attachments(self._key, value)


class GgufPack(NamedTuple):
    """The reader, layers and patcher of ComfyUI-GGUF, which leave the weights mapped."""

    reader: Callable[[str], Any]
    operations: object
    patcher_class: type

    @classmethod
    def of(cls, patcher: Patcher) -> "GgufPack | None":
        """Return the pack that loaded this patcher's model, if it did."""
        kind = next((x for x in type(patcher).__mro__ if x.__name__ == "GGUFModelPatcher"), None)
        if kind is None:
            return None
        reader = sys.modules[kind.__module__].gguf_sd_loader
        return cls(reader, patcher.model.model_config.custom_operations, kind)

    def read(self, path: Path) -> tuple[dict[str, Tensor], Any]:
        """Return a file's tensors, and its metadata if this version of the pack reads any."""
        result = self.reader(str(path))
        tensors, extra = result if isinstance(result, tuple) else (result, {})
        return tensors, extra.get("metadata")

    def load(self, tensors: dict[str, Tensor], metadata: Any) -> Any:
        patcher = load_state_dict(tensors, {"custom_operations": self.operations}, metadata)
        patcher.__class__ = self.patcher_class
        return patcher
