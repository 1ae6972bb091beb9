"""Look up ComfyUI's private names as dotted strings, and say which of them this ComfyUI lacks."""

import functools
import importlib
import logging
import sys
from collections.abc import Iterable
from typing import Any

from wan_sp.nodes.comfy.used_names import OBJECTS
from wan_sp.sp_backend.errors import UnsupportedError

logger = logging.getLogger(__name__)

_OF_THE_SERVER = "comfy_execution.graph"
"""It imports every node, so it is left alone in a script."""


class MissingNameError(UnsupportedError):
    """This ComfyUI lacks a private name that wan-sp uses."""


def find(name: str, default: Any = None) -> Any:
    """Return what a dotted name in one of ComfyUI's modules refers to, or `default` if it is gone."""
    value, gone = _follow(name, {})
    return default if gone else value


def missing(names: Iterable[str], **objects: Any) -> list[str]:
    """Return those of these dotted names that are gone, each up to its first missing part.

    A name starts with a module, or with a key of `objects`. Those of a patcher or a VAE that is not given are
    passed over.
    """
    if "server" not in sys.modules:
        names = (name for name in names if not name.startswith(_OF_THE_SERVER))
    unknown = dict.fromkeys(OBJECTS)
    return sorted({gone for name in names if (gone := _follow(name, unknown | objects)[1])})


def require(gone: Iterable[str], purpose: str, otherwise: str) -> None:
    """Raise if any names are `gone`. They are needed for `purpose`, and `otherwise` is a second remedy."""
    if names := ", ".join(gone):
        raise MissingNameError(
            f"ComfyUI {_version()} has no {names}, which wan-sp needs for {purpose}; "
            f"update wan-sp and ComfyUI, or {otherwise}."
        )


def warn_of(gone: Iterable[str], consequence: str) -> None:
    """Log once for each of these names that it is gone, where the result is right without it."""
    for name in gone:
        _warn_once(name, consequence)


@functools.cache
def _warn_once(name: str, consequence: str) -> None:
    logger.warning("wan-sp: ComfyUI %s has no %s, so %s; update wan-sp.", _version(), name, consequence)


def _version() -> str:
    return find("comfyui_version.__version__", "of an unknown version")


def _follow(name: str, objects: dict[str, Any]) -> tuple[Any, str | None]:
    """Return the value of a dotted name, or else the shortest start of it that is gone."""
    parts, value = name.split("."), None
    for length, part in enumerate(parts, 1):
        path = ".".join(parts[:length])
        if length == 1 and part in objects:
            value = objects[part]
        elif length > 1 and hasattr(value, part):
            value = getattr(value, part)
        elif (length == 1 or hasattr(value, "__path__")) and (module := _imported(path)):
            value = module
        else:
            return None, path
        if value is None:  # An attribute that is not set now says nothing of its own attributes.
            break
    return value, None


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:  # It exists, and lacks a library.
            raise
        return None
