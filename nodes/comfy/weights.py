"""What loading, merging and placing weights use of ComfyUI's internals."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import comfy.float
import comfy.lora
import comfy.model_base
import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.quant_ops
import comfy.sd
import comfy.utils
import comfy.weight_adapter
import folder_paths
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.ops.fused import FP8
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.torch_internals import tree_map_only
from wan_sp.weights.files import MappedStateDict

PREFIX = "diffusion_model"
WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": FP8},
    "fp8_e4m3fn_fast": {"dtype": FP8, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
"""The model options for each choice of the stock loader's `weight_dtype`."""
_MOST_PRELOADED_BYTES = 16 * 1024
"""Dynamic VRAM loads a smaller layer once, and leaves it in the file's dtype."""
QuantizedTensor: Any = comfy.quant_ops.QuantizedTensor


# Loading.


class Dtypes(NamedTuple):
    """What ComfyUI chose for a model, by its flags and its GPU."""

    weights: torch.dtype
    cast: torch.dtype | None

    @classmethod
    def of(cls, patcher: Any) -> "Dtypes":
        config = patcher.model.model_config
        return cls(config.unet_config["dtype"], config.manual_cast_dtype)


def load_state_dict(tensors: dict[str, Tensor], options: Mapping[str, Any], metadata: Any = None) -> Any:
    """Return a patcher as the stock loader would, or None if ComfyUI does not know the model."""
    return comfy.sd.load_diffusion_model_state_dict(tensors, dict(options), metadata=metadata)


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
def assigning_weights() -> Iterator[None]:
    """Have new models take their state dict's tensors as they are. Those that it lacks are on "meta"."""
    base = comfy.model_base.BaseModel
    build, load = base.__init__, base.load_model_weights

    def assign(model: Any, tensors: dict[str, Tensor], unet_prefix: str = "", assign: bool = False) -> Any:
        _defer_casts(model.diffusion_model, tensors, unet_prefix)
        return load(model, tensors, unet_prefix, assign=True)

    base.__init__, base.load_model_weights = init_empty_weights(include_buffers=False)(build), assign
    try:
        yield
    finally:
        base.__init__, base.load_model_weights = build, load


def _defer_casts(model: nn.Module, tensors: dict[str, Tensor], prefix: str) -> None:
    """Keep the plain matrices of a quantized file mapped. Their layers would each cast a copy."""
    for name, layer in model.named_modules():
        x, options = tensors.get(key := f"{prefix}{name}.weight"), getattr(layer, "factory_kwargs", None)
        is_plain = type(x) is Tensor and f"{prefix}{name}.comfy_quant" not in tensors
        if x is not None and is_plain and options and x.dtype != options["dtype"]:
            tensors[key] = LazyWeight(x, options["dtype"])


def model_dtype(layer: nn.Module, leaf: str) -> torch.dtype | None:
    """Return the dtype that a layer was built to hold a tensor in, or None if the file decides."""
    return getattr(layer, f"{leaf}_comfy_model_dtype", None)


def gguf_files() -> list[Path]:
    folders = map(Path, folder_paths.get_folder_paths("diffusion_models"))
    found = ((x, folder_paths.recursive_search(str(x), [".git"])[0]) for x in folders)
    return [folder / name for folder, names in found for name in names if name.lower().endswith(".gguf")]


# Merging.


def is_loaded_by_itself(layer: nn.Module) -> bool:
    """Whether stock applies patches to a layer's own parameters. It skips those beside child layers'."""
    return all(next(child.parameters(), None) is None for child in layer.children())


def merged_shape(key: str, patches: Sequence[Any], weight: Tensor) -> torch.Size:
    """Return the shape that a weight has with these patches, which may pad it."""
    return torch.Size(comfy.lora.calculate_shape(patches, weight, key))


def merge(patcher: Any, key: str, patches: Sequence[Any], device: torch.device) -> None:
    """Replace a weight of the patcher's model with a patched copy, by the patcher's own method."""
    with patch_attr(patcher, "patches", {key: patches}), patch_attr(patcher, "backup", {key: None}):
        patcher.patch_weight_to_device(key, device)


class _Backup(NamedTuple):
    weight: Tensor
    inplace_update: bool = False


def back_up(patcher: Any, key: str, weight: Tensor) -> Callable[[], object]:
    """Put an unpatched weight where the model's patchers look for it. Return what takes it out again."""
    patcher.backup[key] = _Backup(weight)
    return partial(patcher.backup.pop, key, None)


def mark_as_merged(layer: nn.Module) -> None:
    """Tell ComfyUI that a layer's weights have their patches, so that saving does not apply them again."""
    vars(layer)["comfy_patched_weights"] = True


def with_hooks(patcher: Any, key: str, patches: Sequence[Any], unpatched: Tensor) -> Tensor:
    """Return a weight of the patcher's model with hooks' patches, which stock applies last and in fp32."""
    weight, requantize, _ = comfy.model_patcher.get_key_weight(patcher.model, key)
    dense = weight.to(torch.float32, copy=True)
    dense = dense.dequantize() if isinstance(dense, QuantizedTensor) else dense
    dense = comfy.lora.calculate_weight(patches, dense, key, original_weights={key: [(unpatched, None)]})
    seed = comfy.utils.string_to_seed(key)
    if requantize:
        return requantize(dense, seed=seed, return_weight=True)
    return comfy.float.stochastic_rounding(dense, weight.dtype, seed=seed)


def map_adapters(patches: Sequence[Any], convert: Callable[[Tensor], Tensor]) -> list[Any]:
    """Return one weight's patches with their low-rank tensors converted. Whole weights are left."""

    def converted(patch: Any) -> Any:
        if isinstance(patch, comfy.weight_adapter.WeightAdapterBase):
            patch = copy.copy(patch)
            patch.weights = tree_map_only(Tensor, convert, patch.weights)
        return patch

    return [(strength, converted(patch), *rest) for strength, patch, *rest in patches]


# How layers use their weights.


def set_casting(layer: nn.Module, is_cast: bool, is_forced: bool) -> None:
    """Have a layer cast its weights to its input's dtype. If forced, quantized ones are dequantized."""
    if hasattr(layer, "comfy_cast_weights"):
        always = type(layer).comfy_cast_weights  # type: ignore[attr-defined]
        vars(layer).update(comfy_cast_weights=always or is_cast, comfy_force_cast_weights=is_forced)


def set_wrappers(layer: nn.Module, leaf: str, wrappers: Sequence[Any]) -> None:
    """Set the functions that a layer applies to its weight or bias at each call."""
    if hasattr(layer, f"{leaf}_function"):
        vars(layer)[f"{leaf}_function"] = list(wrappers)


def move_wrappers(layer: nn.Module, device: torch.device) -> None:
    comfy.model_patcher.move_weight_functions(layer, device)


def convert_layer(layer: Any, *args: Any, **kwargs: Any) -> None:
    """Do a layer's part of `Module.to` by its class's method, which the quantized layers override."""
    type(layer)._apply(layer, *args, **kwargs)


def fp8_matmul_of(layer: Any, weight: Tensor) -> bool | None:
    """Whether a layer multiplies in fp8, or None if its weight or its file does not let it."""
    if getattr(layer, "quant_format", None) == "float8_e4m3fn":
        return None if layer._full_precision_mm_config else not layer._full_precision_mm
    kinds = {comfy.ops.manual_cast.Linear: False, comfy.ops.fp8_ops.Linear: True}
    return kinds.get(type(layer)) if weight.dtype == FP8 else None


def set_fp8_matmul(layer: Any, is_on: bool) -> None:
    if hasattr(layer, "quant_format"):
        layer._full_precision_mm = not is_on
    else:
        layer.__class__ = (comfy.ops.fp8_ops if is_on else comfy.ops.manual_cast).Linear


# Dynamic VRAM, which is ComfyUI's default on NVIDIA GPUs, and has its own way to round weights.


def uses_dynamic_vram() -> bool:
    """Whether the stock loader would use dynamic VRAM."""
    return comfy.model_patcher.CoreModelPatcher is not comfy.model_patcher.ModelPatcher


def find_paged_layers(model: nn.Module) -> frozenset[str]:
    """Name the layers that dynamic VRAM copies to the GPU on demand, by their size in the file's dtypes."""
    layers = model.named_modules(prefix=PREFIX)
    casting = ((name, x) for name, x in layers if hasattr(x, "comfy_cast_weights") and is_loaded_by_itself(x))
    return frozenset(name for name, x in casting if management.module_size(x) > _MOST_PRELOADED_BYTES)


def merged_as_paged(
    key: str, patches: Sequence[Any], layer: nn.Module, weight: Any, dtype: torch.dtype
) -> Tensor:
    """Return a patched copy of a paged layer's weight, as it stays on the GPU. `dtype` is the model's."""
    is_quantized = isinstance(weight, QuantizedTensor)
    if type(layer) is comfy.ops.fp8_ops.Linear and weight.dtype == FP8:
        dtype = management.lora_compute_dtype(weight.device)
    elif weight.dtype == torch.float32 and not is_quantized:  # As is the patch embedding's input.
        dtype = weight.dtype
    dense = weight.to(dtype).dequantize() if is_quantized else weight.to(dtype, copy=True)
    dense = comfy.model_patcher.LowVramPatch(key, {key: patches})(dense)
    seed = comfy.utils.string_to_seed(key.rpartition(".")[0])
    if is_quantized:
        merged = weight.requantize_from_float(dense, scale="recalculate", stochastic_rounding=seed)
        return merged.to(weight.dtype)
    return comfy.float.stochastic_rounding(dense, weight.dtype, seed=seed)


def leave_dynamic_vram(patcher: Any) -> None:
    """Take a patcher that is about to change its class off its model's list of dynamic ones.

    The last to leave that list unpins the model's host memory. If that is freed while still pinned, later
    copies from the same addresses give the GPU the old bytes.
    """
    getattr(patcher.model, "dynamic_patchers", set()).discard(id(patcher))
