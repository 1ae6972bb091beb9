"""Rebind ComfyUI's attention functions in a worker, so that split tokens reach them through Ulysses."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from wan_sp.nodes.comfy import attention as comfy_attention
from wan_sp.nodes.comfy.sparse_attention import SparseOverride
from wan_sp.nodes.worker.split.attention import split_aware

Function = Callable[..., Any]

_wrappers: list[Function] = []
"""Our wrappers of ComfyUI's attention functions."""
_default_globals: list[tuple[dict[str, Any], str]] = []
"""The globals through which ComfyUI's models call the default attention."""


@functools.cache
def install() -> None:
    """Rebind the names for good. Nodes' functions import them from ComfyUI too, so they get ours.

    A kernel that is not known to be dense is probed, as a node's is.
    """
    default = comfy_attention.default_function()
    wrappers = {
        kernel: split_aware(
            kernel, is_default=kernel is default, is_foreign=not comfy_attention.is_dense(kernel)
        )
        for kernel in {default, *comfy_attention.stock_functions().values()}
    }
    _wrappers.extend(wrappers.values())
    _default_globals.extend(comfy_attention.default_globals())
    comfy_attention.replace_functions(wrappers)


@contextmanager
def replacements_as_kernels(guard: Callable[[Function], Function]) -> Iterator[None]:
    """Wrap any function that a node has put in the place of the default attention."""
    found = [(scope, name, scope[name]) for scope, name in _default_globals if name in scope]
    replaced = [(scope, name, function) for scope, name, function in found if not _is_ours(function)]
    wrappers = [split_aware(guard(function), is_foreign=True) for _, _, function in replaced]
    for (scope, name, _), wrapper in zip(replaced, wrappers, strict=True):
        scope[name] = wrapper
    try:
        yield
    finally:
        for (scope, name, function), wrapper in zip(replaced, wrappers, strict=True):
            if scope.get(name) is wrapper:
                scope[name] = function


@contextmanager
def override_as_kernel(options: dict[str, Any], guard: Callable[[Function], Function]) -> Iterator[None]:
    """Guard the attention override among these `transformer_options`, or those beneath a sparse one."""

    def prepared(override: Function) -> Function:
        if sparse := SparseOverride.of(override):
            sparse.beneath = sparse.beneath and prepared(sparse.beneath)
            return sparse
        return override if comfy_attention.backend_selected_by(override) else guard(override)

    if override := options.get(comfy_attention.OVERRIDE):
        options[comfy_attention.OVERRIDE] = prepared(override)
    try:
        yield
    finally:
        if override:
            options[comfy_attention.OVERRIDE] = override


def _is_ours(function: Any) -> bool:
    return any(function is wrapper for wrapper in _wrappers)
