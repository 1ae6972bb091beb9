"""Tell plugins' code from what a worker can import, and name a plugin in a message."""

import os
import sys
import types

from wan_sp.nodes.comfy import folders as comfy_folders
from wan_sp.nodes.comfy import patcher as comfy_patcher
from wan_sp.nodes.comfy.attributes import DYNAMIC_VRAM_ATTRIBUTES
from wan_sp.nodes.host.packs import is_in_pack
from wan_sp.nodes.mirror.policy import Policy
from wan_sp.nodes.mirror.stand_ins import culprit


def policy() -> Policy:
    """Return what a forward copies to the workers, and what it leaves here."""
    return Policy(is_plugins, comfy_patcher.STAYING, DYNAMIC_VRAM_ATTRIBUTES)


def calling_plugin() -> str:
    """Name the innermost function of a plugin on this thread's stack."""
    return culprit(
        lambda scope: (
            (module := sys.modules.get(scope.get("__name__", ""))) is not None and is_plugins(module)
        )
    )


def by_pack(message: str) -> str:
    """Shorten each plugin's path in a message, so that it starts with the name of its pack."""
    for folder in (*comfy_folders.plugin_folders(), comfy_folders.ROOT):
        message = message.replace(f"{folder}{os.sep}", "")
    return message


def is_plugins_code(x: object) -> bool:
    """Whether it is a function, a method or a class of a plugin, or an object of such a class."""
    while (inner := getattr(x, "__func__", getattr(x, "func", None))) is not None and callable(inner):
        x = inner
    name = (
        x.__globals__.get("__name__") if isinstance(x, types.FunctionType) else getattr(x, "__module__", None)
    )
    return isinstance(name, str) and (name not in sys.modules or is_plugins(sys.modules[name]))


def is_plugins(module: types.ModuleType) -> bool:
    """Whether it is a plugin's, or one that ComfyUI has loaded from a path as it does those."""
    package = module.__name__.partition(".")[0]
    if package == "wan_sp":
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return package == "__main__" or not package.isidentifier() or (bool(file) and is_in_pack(file))
