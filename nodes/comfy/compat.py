"""What we use of ComfyUI's internals, which change often. The other `comfy_*` modules have the rest.

This one loads with the plugin, where a failure would hide every node. So it imports only ComfyUI's core, and
looks up any other name in the function that uses it.
"""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
import torch
from comfy.cli_args import args
from torch import Tensor, nn

from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.sp_backend.errors import InputError

FOLDER: str = os.path.dirname(folder_paths.__file__)  # noqa: PTH120 - as the modules' own paths spell it
COMPILE_KEYS = {
    "comfy_api.torch_helpers.torch_compile.COMPILE_KEY": "torch.compile",
    "comfy_api.torch_helpers.torch_compile.TORCH_COMPILE_KWARGS": "torch_compile_kwargs",
}
"""Each with its last known value, since a model without a compile node must run if it is gone."""
PREFETCHER = "comfy.model_prefetch.make_prefetch_queue"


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


def plugin_folders() -> list[str]:
    return folder_paths.get_folder_paths("custom_nodes")


# The prompt that is running.


def prompt_id() -> str | None:
    from comfy_execution.utils import get_executing_context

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


# A model, and its patcher.


def undo_loading(patcher: Any) -> None:
    """Take the weights off the GPU and their patches off them, if a stock sampler has loaded this model."""
    model = patcher.model
    if model.current_weight_patches_uuid is not None or patcher.loaded_size() or patcher.backup:
        patcher.unpatch_model(patcher.offload_device)


def unloaded(patcher: Any) -> nn.Module:
    """Return a patcher's transformer, once no patcher has it loaded or patched."""
    loaded = management.current_loaded_models
    others = [each for each in loaded if each.model is None or not patcher.is_clone(each.model)]
    for device in {each.device for each in loaded if each not in others}:
        management.free_memory(1e30, device, keep_loaded=others)
    patcher.unpatch_model(patcher.offload_device)
    return patcher.model.diffusion_model


def copy_plugin_attributes(patcher: Any, clone: Any) -> None:
    """Give a clone the attributes that a subclass has added, such as ours and ComfyUI-GGUF's."""
    vars(clone).update({name: x for name, x in vars(patcher).items() if name not in vars(clone)})


def method_inside_wrappers(model: nn.Module) -> str:
    """Name the method that a model's wrappers surround, or "forward" if that runs layers outside them."""
    if getattr(model.forward, "__func__", None) is not type(model).forward:
        return "forward"
    for forward in (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind)):
        code: Any = getattr(forward, "__code__", None)
        if code is None or not code.co_filename.startswith(f"{FOLDER}{os.sep}comfy{os.sep}"):
            break
        if {"WrapperExecutor", "_forward"} <= set(code.co_names):
            return "_forward"
        if {name for name in code.co_names if hasattr(model, name)} != {"forward"}:
            break  # It does more than pass its arguments on to its base class.
    return "forward"


def for_the_sampler(options: Mapping[str, Any], method: str) -> list[Any]:
    """Return the wrappers and callbacks in `transformer_options` that this method never calls."""
    from comfy.patcher_extension import WrappersMP

    wrappers = options.get("wrappers", {})
    inside = WrappersMP.DIFFUSION_MODEL if method == "forward" else None
    return [*(x for kind, x in wrappers.items() if kind != inside), *options.get("callbacks", {}).values()]


def become_worker() -> None:
    """Stop ComfyUI from moving models and prefetching blocks: in a worker, we place them."""
    management.load_models_gpu = do_nothing = lambda *args, **kwargs: None
    if comfy_names.find(PREFETCHER):
        module, _, name = PREFETCHER.rpartition(".")
        setattr(comfy_names.find(module), name, do_nothing)


def compile_keys() -> tuple[str, str]:
    """Return the keys under which TorchCompileModel stores its wrapper and its arguments."""
    wrapper, arguments = (comfy_names.find(name, known) for name, known in COMPILE_KEYS.items())
    return wrapper, arguments


# ComfyUI's own choices.


def model_device() -> torch.device:
    return management.get_torch_device()


def vae_device() -> torch.device:
    return management.vae_device()


def attention_name() -> str:
    from comfy.ldm.modules.attention import optimized_attention

    return optimized_attention.__name__.removeprefix("attention_")


def flags() -> dict[str, Any]:
    return dict(vars(args))


def reserved_bytes() -> int:
    return int((args.reserve_vram or 0) * 2**30)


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


# Stock sampling with no server, for the selftest.


def shapes_of(network: str, config: Mapping[str, Any]) -> dict[str, torch.Size]:
    """Return the shapes of the weights of a class under `comfy.ldm`."""
    import comfy.ops

    module, _, name = f"comfy.ldm.{network}".rpartition(".")
    kind = getattr(importlib.import_module(module), name)
    model = kind(**config, operations=comfy.ops.manual_cast, device="meta")
    return {name: x.shape for name, x in model.state_dict().items()}


def load_stock(path: Path, lora: dict[str, Tensor]) -> Any:
    import comfy.sd

    patcher = comfy.sd.load_diffusion_model(str(path))
    return comfy.sd.load_lora_for_models(patcher, None, lora, 1.0, 0.0)[0] if lora else patcher


@torch.inference_mode()
def sample_one_step(
    patcher: Any, noises: Sequence[Tensor], texts: Tensor, extras: Mapping[str, Any], cfg: float
) -> Tensor:
    """Return the values of the video, and then of any sound. `texts` has the positive and the negative."""
    import comfy.nested_tensor
    import comfy.sample

    def latent(parts: Sequence[Tensor]) -> Any:
        return comfy.nested_tensor.NestedTensor(parts) if len(parts) > 1 else parts[0]

    conditioning = ([[text, dict(extras)]] for text in texts)
    inputs = "euler", "simple", *conditioning, latent([torch.zeros_like(x) for x in noises])
    result = comfy.sample.sample(patcher, latent(noises), 1, cfg, *inputs, disable_pbar=True, seed=0)
    return torch.cat([x.flatten() for x in (result.unbind() if result.is_nested else [result])])


def unload_all() -> None:
    management.unload_all_models()
    management.soft_empty_cache()
