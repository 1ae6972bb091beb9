"""All that we use of ComfyUI's internals. They change often, so no other module imports them."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_detection
import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.patcher_extension
import comfy.sd
import comfy.weight_adapter
import folder_paths
import torch
from comfy.cli_args import PerformanceFeature, args
from comfy_execution.utils import get_executing_context
from torch import Tensor, nn

from wan_sp.sp_backend.errors import InputError

ModelPatcher: Any = comfy.model_patcher.ModelPatcher
LoRAAdapter: Any = comfy.weight_adapter.LoRAAdapter


# Files.


def file_names(kind: str) -> list[str]:
    """List the files that the stock loader lists, and the GGUF files beside them."""
    found = (folder_paths.recursive_search(x, [".git"])[0] for x in folder_paths.get_folder_paths(kind))
    ggufs = (name for names in found for name in names if name.lower().endswith(".gguf"))
    return sorted({*folder_paths.get_filename_list(kind), *ggufs})


def file_path(kind: str, name: str) -> Path:
    if (path := folder_paths.get_full_path(kind, name)) is None:
        raise InputError(f"There is no {name!r} in models/{kind}; put it there, or choose another file.")
    return Path(path).absolute()


# The prompt that is running.


def prompt_id() -> str | None:
    context = get_executing_context()
    return context.prompt_id if context else None


def is_cancelled() -> bool:
    """Whether Cancel was pressed during this prompt.

    Outside a prompt the flag may be left from an earlier one.
    """
    return prompt_id() is not None and management.processing_interrupted()


def check_cancel() -> None:
    if is_cancelled():
        management.throw_exception_if_processing_interrupted()


def run_wrapped(model: nn.Module, forward: Callable[..., Tensor], *inputs: Any, **extras: Any) -> Tensor:
    """Call `forward` through the wrappers that other nodes have registered, which the last input holds."""
    extension = comfy.patcher_extension
    wrappers = extension.get_all_wrappers(extension.WrappersMP.DIFFUSION_MODEL, inputs[-1])
    return extension.WrapperExecutor.new_class_executor(forward, model, wrappers).execute(*inputs, **extras)


def compile_keys() -> tuple[str, str]:
    """Return the keys under which TorchCompileModel stores its wrapper and its arguments."""
    from comfy_api.torch_helpers import torch_compile  # Loading the plugin imports nothing new.

    return torch_compile.COMPILE_KEY, torch_compile.TORCH_COMPILE_KWARGS


# ComfyUI's own choices.


def model_device() -> torch.device:
    return management.get_torch_device()


def vae_device() -> torch.device:
    return management.vae_device()


def attention() -> str:
    """Return diffusers' name for ComfyUI's attention backend. Its other ones give torch's result."""
    if management.sage_attention_enabled():
        return "sage"
    if management.flash_attention_enabled():
        return "flash"
    return "xformers" if management.xformers_enabled() else "native"


def sdpa_priority() -> tuple[str, ...]:
    """Return ComfyUI's order of SDPA kernels, which matters where torch has no flash attention."""
    return tuple(kernel.name for kernel in getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", ()))


def reserved_bytes() -> int:
    return int((args.reserve_vram or 0) * 2**30)


def uses_fp8_matmul(is_asked_for: bool) -> bool:
    is_wanted = is_asked_for or PerformanceFeature.Fp8MatrixMultiplication in args.fast
    return is_wanted and management.supports_fp8_compute(model_device())


# Models without weights.


class EmptyModel(NamedTuple):
    """ComfyUI's wrapper of a transformer, with no transformer in it."""

    model: nn.Module
    config: Mapping[str, Any]
    weight_dtype: torch.dtype
    compute_dtype: torch.dtype


def empty_model(
    header: Mapping[str, Tensor],
    metadata: Mapping[str, str],
    weight_dtype: torch.dtype | None,
    compute_dtype: torch.dtype | None,
    has_scales: bool,
) -> EmptyModel | None:
    """Build ComfyUI's model wrapper from meta tensors under the original names, or None if it is unknown.

    A dtype that is None is chosen as the stock loader would.
    """
    config = comfy.model_detection.model_config_from_unet(header, "", metadata=metadata)
    if config is None:
        return None
    supported = config.supported_inference_dtypes
    weight_dtype = weight_dtype or management.unet_dtype(
        model_params=sum(x.numel() for x in header.values()),
        supported_dtypes=supported,
        weight_dtype=None if has_scales else max(header.values(), key=Tensor.numel).dtype,
    )
    cast = management.unet_manual_cast(None if has_scales else weight_dtype, model_device(), supported)
    config.set_inference_dtype(weight_dtype, compute_dtype or cast)
    config.unet_config["disable_unet_model_creation"] = True
    model = config.get_model(header, "")
    # By this ComfyUI would evict models, and split batches, for memory that only the workers use.
    model.memory_required = lambda *_, **__: 0
    return EmptyModel(model, config.unet_config, weight_dtype, compute_dtype or cast or weight_dtype)


class _Header(dict[str, Tensor]):
    """A state dict that answers lookups, so that ComfyUI can detect the model, but has nothing to load."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __missing__(self, key: str) -> Tensor:
        return self._tensors[key]


def empty_vae(tensors: Mapping[str, Tensor]) -> Any | None:
    """Build ComfyUI's VAE object with its layers on the meta device, or None if it is unknown."""

    def is_news(record: logging.LogRecord) -> bool:
        return "Missing VAE keys" not in record.getMessage()

    logging.root.addFilter(is_news)
    try:
        with torch.device("meta"):
            vae = comfy.sd.VAE(sd=_Header(tensors))
    finally:
        logging.root.removeFilter(is_news)
    return vae if vae.first_stage_model is not None else None


def fill_vae(vae: Any, model: nn.Module, patcher: Any) -> None:
    vae.first_stage_model, vae.patcher, vae.size = model, patcher, patcher.size
    vae.device = torch.device("cpu")  # Clips reach the workers from there, so need not visit a GPU.
    vae.memory_used_encode = vae.memory_used_decode = lambda *_: 1


# Memory.


class LoadedModels:
    """ComfyUI's own models on one device, as an `Evictable`. Those that are `spared` are never evicted."""

    def __init__(self, device: torch.device, spared: Callable[[Any], bool]) -> None:
        self._device = device
        self._spared = spared

    def _loaded(self, are_spared: bool) -> list[Any]:
        here = (x for x in management.current_loaded_models if x.device == self._device and x.model)
        return [loaded for loaded in here if self._spared(loaded.model) == are_spared]

    @property
    def resident_bytes(self) -> int:
        return sum(loaded.model.loaded_size() for loaded in self._loaded(are_spared=False))

    def evict(self) -> None:
        management.free_memory(1e30, self._device, keep_loaded=self._loaded(are_spared=True))
