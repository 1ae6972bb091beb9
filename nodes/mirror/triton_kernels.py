"""Copy a plugin's Triton kernel. It holds locks and compiled code, so it is made anew from its function."""

import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any

from wan_sp.nodes.mirror.stand_ins import Unsent

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")

_kernels: dict[object, Any] = {}
"""Those made in this process, so that each is compiled and tuned once, and not in every forward."""


def is_kernel(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ()))


def reduce_kernel(kernel: Any) -> tuple[Any, ...]:
    if hasattr(kernel, "configs"):
        hooks = {name: getattr(kernel, name) for name in ("reset_to_zero", "restore_value")}
        pruning = {"early_config_prune": kernel.early_config_prune, "perf_model": kernel.perf_model}
        pruning["top_k"] = kernel.configs_top_k
        return _decorated, (kernel.fn, "autotune", (kernel.configs, kernel.keys, pruning), hooks)
    if hasattr(kernel, "values"):
        return _decorated, (kernel.fn, "heuristics", (kernel.values,), {})
    if not isinstance(kernel.fn, types.FunctionType):
        return Unsent, (f"a Triton kernel of the kind {type(kernel).__name__}",)
    options = {name: getattr(kernel, name) for name in _OPTIONS if hasattr(kernel, name)}
    return _kernel, (kernel.fn, kernel.fn.__annotations__, options)


def _kernel(function: types.FunctionType, annotations: dict[str, Any], options: Mapping[str, Any]) -> Any:
    if function.__code__ not in _kernels:
        function.__annotations__ = annotations
        _kernels[function.__code__] = importlib.import_module("triton").jit(function, **options)
    return _kernels[function.__code__]


def _decorated(kernel: Any, decorator: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if (key := (id(kernel), decorator)) not in _kernels:
        _kernels[key] = getattr(importlib.import_module("triton"), decorator)(*args, **kwargs)(kernel)
    return _kernels[key]
