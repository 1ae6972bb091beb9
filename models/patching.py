"""Every private name of diffusers and accelerate that wan-sp uses.

An upgrade of those libraries has this file to check, and the subclasses that override a private method.
torch's private names are in `sp_backend/torch_internals.py`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import torch
from diffusers.hooks.group_offloading import GroupOffloadingHook
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor, nn

from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.torch_internals import forward_hooks

FIRST_BLOCK_CACHE_DECISION = "_should_compute_remaining_blocks"
"""The method of FirstBlockCache's hook that decides whether to run the other blocks."""
MAG_CACHE_CALIBRATION = "_perform_calibration_step"
"""The method of MagCache's hook that records one step's magnitude ratio."""
RESET_CACHE = "_reset_stateful_cache"
"""The method of a transformer that empties its step cache."""
CALLBACK_SETTINGS = ("_interrupt", "_guidance_scale", "_attention_kwargs")
"""The attributes that callbacks set on a pipeline to steer it."""
CONTEXT_PARALLEL_MESHES = ("_ulysses_mesh", "_flattened_mesh")
"""The attributes of a `ContextParallelConfig` that hold its device meshes."""

_WEIGHT_HOOKS = ("diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting", "accelerate.hooks")
_LIBRARIES = ("wan_sp.", "diffusers.", "torch.", "peft.", "bitsandbytes.")

# The hooks that diffusers, accelerate and scripts put on models.


def has_user_hooks(module: nn.Module) -> bool:
    """Whether a script's own code surrounds the forward, and may count on the stock calls and shapes."""
    hooks = forward_hooks(module).values()
    forward = vars(module).get("_old_forward", module.forward)  # accelerate keeps the real one there.
    homes = (str(getattr(getattr(x, "func", x), "__module__", "")) for x in (*hooks, forward))
    return not all(home.startswith(_LIBRARIES) for home in homes)


def unpatched(method: str, *kinds: type) -> tuple[Callable[..., Any], ...]:
    """Return that method of each of these classes, leaving out any that a script has already replaced."""
    methods = ((kind, getattr(kind, method)) for kind in kinds)
    return tuple(x for kind, x in methods if getattr(x, "__globals__", {}).get("__name__") == kind.__module__)


def innermost_forward(module: nn.Module) -> Callable[..., Any]:
    """Return the forward that runs inside the hooks of diffusers and accelerate, which wrap it."""
    return getattr(*_forward_slot(module))


def replace_innermost_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """Replace the forward inside those hooks. None restores the class's own."""
    owner, name = _forward_slot(module)
    vars(owner).pop(name, None)
    if forward or (owner, name) != (module, "forward"):
        vars(owner)[name] = forward or MethodType(type(module).forward, module)


def patch_innermost_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace the forward inside those hooks for the length of a `with` block."""
    return patch_attr(*_forward_slot(module), forward)


def _forward_slot(module: nn.Module) -> tuple[Any, str]:
    if hooks := _hook_chain(module):
        return hooks[0], "forward" if hooks[0].original_forward is None else "original_forward"
    return module, "_old_forward" if "_old_forward" in vars(module) else "forward"


def _hook_chain(module: nn.Module) -> list[Any]:
    """The records in which diffusers' hooks keep the forwards that they wrap, innermost first."""
    return getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])


def has_accelerate_hook(module: nn.Module) -> bool:
    """Whether accelerate has hooked the module, as a pipeline's CPU offloading does."""
    return hasattr(module, "_hf_hook")


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def group_offloads(model: nn.Module) -> list[GroupOffloadingHook]:
    hooks = (hook for module in model.modules() for hook in diffusers_hooks(module).values())
    return [hook for hook in hooks if isinstance(hook, GroupOffloadingHook)]


def is_offloaded_by_others(model: nn.Module) -> bool:
    """Whether hooks move its layers to and from the device."""
    layers = (vars(module) for module in model.modules() if module is not model)
    return any("_hf_hook" in layer for layer in layers) or bool(group_offloads(model))


def is_weight_managed(module: nn.Module) -> bool:
    """Whether diffusers or accelerate has hooked the module, and only to move or cast weights."""
    hooks = [*diffusers_hooks(module).values(), *filter(None, [vars(module).get("_hf_hook")])]
    return bool(hooks) and all(type(hook).__module__ in _WEIGHT_HOOKS for hook in hooks)


# Attention.


def default_processor_class(attn: Any) -> Any:
    """The class of the processor that diffusers gives this attention layer."""
    return attn._default_processor_cls


def attention_backend_of(processor: Any) -> Any:
    """The backend that `set_attention_backend` gave a processor, or None."""
    return getattr(processor, "_attention_backend", None)


def copy_attention_backend(source: Any, target: Any) -> None:
    """Give the processor `target` the backend of the processor `source`."""
    target._attention_backend = source._attention_backend


def active_attention_backend() -> Any:
    """The backend of processors that have none of their own."""
    return _AttentionBackendRegistry._active_backend


def add_attention_backend(name: str, function: Callable[..., Tensor]) -> None:
    """Give diffusers a backend under a new name. It takes only the members of its enum, so one is added."""
    names: Any = AttentionBackendName
    if name not in names._value2member_map_:
        member = str.__new__(names, name)
        vars(member).update(_name_=name.upper(), _value_=name)
        setattr(names, name.upper(), member)
        names._member_map_[name.upper()] = names._value2member_map_[name] = member
        _AttentionBackendRegistry.register(member)(function)


def uses_context_parallel(model_or_processor: Any) -> bool:
    """Whether diffusers' own `enable_parallelism` was applied."""
    return getattr(model_or_processor, "_parallel_config", None) is not None


# Transformers and VAEs.


def cache_config_of(model: nn.Module) -> Any:
    """The config that was given to `enable_cache`, or None."""
    return getattr(model, "_cache_config", None)


def reset_cache(model: nn.Module) -> None:
    """Empty a transformer's step cache."""
    getattr(model, RESET_CACHE)()


def has_had_peft_adapters(model: nn.Module) -> bool:
    """Whether diffusers has ever had peft put an adapter in the model."""
    return "_hf_peft_config_loaded" in vars(model)


def stays_in_fp32(model: Any, parameter: str) -> bool:
    """Whether diffusers loads the parameter of this name in fp32, whatever dtype is asked for."""
    return not set(model._keep_in_fp32_modules or ()).isdisjoint(parameter.split("."))


def override_vae_methods(vae: nn.Module, encode: Callable[..., Any], decode: Callable[..., Any]) -> None:
    """Replace what `vae.encode` and `vae.decode` call for a batch, or for each slice of it."""
    vars(vae).update(_encode=encode, _decode=decode)


def restore_vae_methods(vae: nn.Module) -> None:
    """Undo `override_vae_methods`."""
    for name in ("_encode", "_decode"):
        vars(vae).pop(name, None)


def upstream_encode(vae: Any, x: Tensor) -> Tensor:
    """Encode with the class's own method, ignoring `override_vae_methods`."""
    return type(vae)._encode(vae, x)


def upstream_decode(vae: Any, z: Tensor, return_dict: bool) -> Any:
    """Decode with the class's own method, ignoring `override_vae_methods`."""
    return type(vae)._decode(vae, z, return_dict)


def causal_padding(conv: Any) -> tuple[int, ...]:
    """The padding of a causal convolution of the VAE, as `F.pad` takes it."""
    return conv._padding


def copy_conv_counts(source: Any, target: Any) -> None:
    """Give the VAE `target` the counts of causal convolutions that `clear_cache` reads."""
    target._cached_conv_counts = source._cached_conv_counts


# Pipelines.


def execution_device(pipe: Any) -> torch.device:
    """The device on which a pipeline runs its models, also when they are offloaded."""
    return pipe._execution_device


def progress_bar_config(pipe: Any) -> dict[str, Any]:
    """The arguments that were given to `set_progress_bar_config`."""
    return getattr(pipe, "_progress_bar_config", {})


def fetch_lora_file(source: str, weight_name: str | None, **hub_options: Any) -> str:
    """The local path of a LoRA in a folder or hub repository. With no `weight_name`, diffusers guesses."""
    # Imported here since it brings in peft, which workers do not need.
    from diffusers.loaders.lora_base import _best_guess_weight_name
    from diffusers.utils import _get_model_file

    weight_name = weight_name or _best_guess_weight_name(source, file_extension=".safetensors")
    return _get_model_file(source, weights_name=weight_name or "?", **hub_options)
