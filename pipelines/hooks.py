"""The hooks that diffusers and accelerate put on models."""

from typing import Any

from diffusers.hooks.group_offloading import GroupOffloadingHook
from torch import nn


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def group_offloads(model: nn.Module) -> list[GroupOffloadingHook]:
    hooks = (hook for module in model.modules() for hook in diffusers_hooks(module).values())
    return [hook for hook in hooks if isinstance(hook, GroupOffloadingHook)]


def is_offloaded_by_others(model: nn.Module) -> bool:
    """Whether hooks move its layers to and from the device."""
    layers = (vars(module) for module in model.modules() if module is not model)
    return any("_hf_hook" in layer for layer in layers) or bool(group_offloads(model))
