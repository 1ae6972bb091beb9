"""Send a model that the caller holds to the workers, as a safetensors file and a few settings."""

import uuid
from pathlib import Path
from typing import Any

from diffusers import ModelMixin
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.patching import attention_backend_of, diffusers_hooks, group_offloads, has_accelerate_hook
from wan_sp.models.state import state_of
from wan_sp.models.transformer.attention import UlyssesProcessor
from wan_sp.models.transformer.block import is_lean
from wan_sp.models.transformer.block_prompts import PromptsProcessor
from wan_sp.models.transformer.cross_attention import CrossProcessor
from wan_sp.models.transformer.parallelize import own_hooks
from wan_sp.models.transformer.step_caches import is_cache_hook
from wan_sp.remote.changes import REMEDY
from wan_sp.sp_backend.errors import UnsupportedError, WanSPError
from wan_sp.sp_backend.torch_internals import forward_hooks, is_compiled_in_place

_OFFLOAD_HOOKS = {"group_offloading", "lazy_prefetch_group_offloading", "layer_execution_tracker"}
_OFFLOAD_SETTINGS = (
    "offload_device",
    "num_blocks_per_group",
    "non_blocking",
    "record_stream",
    "low_cpu_mem_usage",
)


def check_portable(model: nn.Module, model_cls: type[ModelMixin]) -> None:
    """Refuse a model that its config and weights do not describe."""
    if type(model) is not model_cls:
        raise UnsupportedError(
            f"A {type(model).__name__} cannot be sent to workers; pass a {model_cls.__name__}."
        )
    if obstacle := _obstacle(model):
        raise UnsupportedError(
            f"This {model_cls.__name__} cannot be sent to workers, since it has {obstacle}; {REMEDY}. "
            "LoRAs, fused projections, step caches and compiling can be given to the pipeline afterwards."
        )


def write_weights(model: ModelMixin, folder: Path) -> Path:
    file = folder / f"{uuid.uuid4().hex}.safetensors"
    tensors = {**dict(model.named_buffers()), **model.state_dict()}
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    except (OSError, SafetensorError) as error:
        file.unlink(missing_ok=True)
        raise WanSPError(
            f"The weights could not be written to {folder} for the workers ({error}); "
            "set TMPDIR to a disk with room for them."
        ) from error
    return file


def settings_of(model: ModelMixin) -> dict[str, dict[str, Any]]:
    """The calls, by method, that give a rebuilt model the settings of this one."""
    calls: dict[str, dict[str, Any]] = {}
    for module in model.modules():
        if backend := attention_backend_of(getattr(module, "processor", None)):
            calls["set_attention_backend"] = {"backend": backend}
    for hook in group_offloads(model)[:1]:
        calls["enable_group_offload"] = {
            **{name: getattr(hook.config, name) for name in _OFFLOAD_SETTINGS},
            "offload_type": hook.config.offload_type.value,
            "use_stream": hook.config.stream is not None,
        }
    return calls


def _difference(module: nn.Module, fresh: nn.Module, is_root: bool) -> str | None:
    """Describe how a layer differs from the one that the config builds, other than in its tensors' values."""
    for name, x in fresh.named_parameters(recurse=False):
        own: Any = getattr(module, name, None)
        if type(own) not in (nn.Parameter, Tensor) or own.shape != x.shape:
            return f"a {name} of another kind or shape (quantized?)"
    for name, x in () if is_root else vars(fresh).items():  # The proxy copies the root's.
        is_setting = isinstance(x, (int, float, str)) and not name.startswith("_") and name != "training"
        if is_setting and getattr(module, name, None) != x:
            return f"a changed {name!r}"
    return None


def _obstacle(model: ModelMixin) -> str | None:
    if getattr(model, "is_quantized", False):
        return "quantized weights"
    if state_of(model).placement is not None:
        return "weights that a one-rank pipeline looks after"
    stock = dict(skeleton(type(model), model.config).named_modules())
    model_classes = {name: type(module) for name, module in stock.items()}
    if absent := model_classes.keys() - dict(model.named_modules()).keys():
        return f"no layer {min(absent)!r}"
    has_cache = getattr(model, "is_cache_enabled", False)  # The proxy enables it again.
    ours = own_hooks(model)
    for name, module in model.named_modules():
        where = f"at {name!r}" if name else "on it"
        if type(module) is not model_classes.get(name):
            return f"a {type(module).__name__} layer {where} (a LoRA, or fused projections?)"
        if difference := _difference(module, stock[name], is_root=not name):
            return f"{difference} {where}"
        hooks = {name for name, x in diffusers_hooks(module).items() if not (has_cache and is_cache_hook(x))}
        if unknown := hooks - _OFFLOAD_HOOKS:
            return f"the hook {min(unknown)!r} {where}"
        if forward_hooks(module).keys() - ours:
            return f"a forward hook {where}"
        if is_compiled_in_place(module):
            return f"compiled code {where}"
        forward = vars(module).get("forward")
        is_stock = forward is None or getattr(forward, "__func__", None) is type(module).forward
        if not (is_stock or is_lean(module) or diffusers_hooks(module) or has_accelerate_hook(module)):
            return f"a replaced forward {where}"
        processor, default = (type(getattr(x, "processor", None)) for x in (module, stock[name]))
        if processor not in (default, UlyssesProcessor, CrossProcessor, PromptsProcessor):
            return f"a {processor.__name__} {where}"
    if any(hook.config.offload_to_disk_path for hook in group_offloads(model)):
        return "weights offloaded to disk"
    if any(parameter.is_meta for parameter in model.parameters()):
        return "weights that are offloaded, or were never loaded"
    return None
