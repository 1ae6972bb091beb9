"""Replace ComfyUI's functions in a worker, wherever its modules have imported them."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from wan_sp.nodes.comfy import names as comfy_names

Function = Callable[..., Any]


def scopes() -> list[dict[str, Any]]:
    """Return the globals of each of ComfyUI's modules that is imported."""
    return [vars(x) for name, x in sys.modules.items() if name.startswith(("comfy.", "comfy_extras."))]


def replace_functions(wrappers: Mapping[Function, Function], *registries: dict[str, Any]) -> None:
    """Put each wrapper in the place of its function, in ComfyUI's modules and in these registries."""
    by_id = {id(function): wrapper for function, wrapper in wrappers.items()}
    for scope in (*scopes(), *registries):
        scope.update({name: by_id[id(x)] for name, x in scope.items() if id(x) in by_id})


def wrap_named(name: str, wrap: Callable[[Function], Function]) -> None:
    """Replace the function or method of this dotted name by `wrap` of it, for good."""
    path, _, leaf = name.rpartition(".")
    function = inspect.getattr_static(owner := comfy_names.find(path), leaf)
    if inspect.ismodule(owner):
        replace_functions({function: wrap(function)})
    elif isinstance(function, classmethod):
        setattr(owner, leaf, classmethod(wrap(function.__func__)))
    else:
        setattr(owner, leaf, wrap(function))
