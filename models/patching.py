"""The hooks that diffusers, accelerate and scripts put on models."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from diffusers.hooks.group_offloading import GroupOffloadingHook
from torch import nn

_LIBRARIES = ("wan_sp.", "diffusers.", "torch.", "peft.", "bitsandbytes.")


def is_watched(module: nn.Module) -> bool:
    """Whether a script's own code surrounds the forward, and may count on the stock calls and shapes."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    forward = vars(module).get("_old_forward", module.forward)  # accelerate keeps the real one there.
    homes = (str(getattr(getattr(x, "func", x), "__module__", "")) for x in (*hooks, forward))
    return not all(home.startswith(_LIBRARIES) for home in homes)


def unpatched(method: str, *kinds: type) -> tuple[Callable[..., Any], ...]:
    """That method of each of these classes, unless a script has already put its own in its place."""
    methods = ((kind, getattr(kind, method)) for kind in kinds)
    return tuple(x for kind, x in methods if getattr(x, "__globals__", {}).get("__name__") == kind.__module__)


def innermost_forward(module: nn.Module) -> Callable[..., Any]:
    """What runs inside the hooks of diffusers and accelerate, which replace `forward` and keep it."""
    return getattr(*_forward_slot(module))


def replace_innermost_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    """None puts the class's own back."""
    owner, name = _forward_slot(module)
    vars(owner).pop(name, None)
    if forward or (owner, name) != (module, "forward"):
        vars(owner)[name] = forward or MethodType(type(module).forward, module)


def _forward_slot(module: nn.Module) -> tuple[Any, str]:
    for first in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())[:1]:
        return first, "forward" if first.original_forward is None else "original_forward"
    return module, "_old_forward" if "_old_forward" in vars(module) else "forward"


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def group_offloads(model: nn.Module) -> list[GroupOffloadingHook]:
    hooks = (hook for module in model.modules() for hook in diffusers_hooks(module).values())
    return [hook for hook in hooks if isinstance(hook, GroupOffloadingHook)]


def is_offloaded_by_others(model: nn.Module) -> bool:
    """Whether hooks move its layers to and from the device."""
    layers = (vars(module) for module in model.modules() if module is not model)
    return any("_hf_hook" in layer for layer in layers) or bool(group_offloads(model))
