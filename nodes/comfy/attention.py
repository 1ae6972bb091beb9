"""ComfyUI's attention: its kernels, and the arguments of a call to one.

ComfyUI is imported only by the functions that need it, so the planner can import this module without it.

Shapes:  B batch    L tokens    H heads    D head size
"""

import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy import names, rebinding
from wan_sp.nodes.comfy.forward import ids_of_conditions
from wan_sp.nodes.mirror.stand_ins import describe
from wan_sp.ops.attention import FLASH, INT8, KERNELS, NATIVE, SAGE, XFORMERS, Attention, check_int8, is_8_bit
from wan_sp.ops.fastest_attention import MIN_TOKENS, FastestAttention
from wan_sp.sp_backend.errors import UnsupportedError

Function = Callable[..., Any]

OVERRIDE = "optimized_attention_override"
"""The key of `transformer_options` under which a node replaces attention."""

_MODULE = "comfy.ldm.modules.attention"
_FUNCTIONS = {
    NATIVE.name: "attention_pytorch",
    SAGE.name: "attention_sage",
    FLASH.name: "attention_flash",
    XFORMERS.name: "attention_xformers",
}
"""ComfyUI's own function for a kernel of the table. Any other kernel is called as its row says."""
_INT8_FUNCTION = "attention_comfy_kitchen_int8"
"""Only newer ComfyUI has it."""
_KERNEL_NAMES = {function: name for name, function in _FUNCTIONS.items()} | {_INT8_FUNCTION: INT8.name}
_DECORATOR = "wrap_attn"
"""It makes a function follow a node's override, and unpack containers."""
_DENSE = {
    *_KERNEL_NAMES,
    *("attention_basic", "attention_sub_quad", "attention_split", "attention3_sage"),
}
_UNFLAGGED = (NATIVE.name, XFORMERS.name)
"""The kernels that ComfyUI takes on a GPU when no flag names one."""
_SELECTING_OVERRIDE = ("comfy.model_patcher", "optimized_attention_override")
"""The module and the name of the function that `set_model_optimized_attention` makes."""
_DEFAULT_NAMES = ("optimized_attention", "optimized_attention_masked")
"""The globals by which models call the default kernel."""

_PARAMETERS = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_INPUTS = _PARAMETERS[:3]


# The kernel that the settings name.


def check_attention(name: str) -> None:
    """Raise if the package of an `attention_backend` is not installed, or is too old."""
    if name == INT8.name:
        check_int8()
    elif name in KERNELS and not KERNELS[name].is_installed():
        raise UnsupportedError(
            f"attention_backend={name!r} needs the package {KERNELS[name].package}; install it into "
            "ComfyUI's Python, or choose 'auto'."
        )


def check_kernel(name: str) -> None:
    """Raise if ComfyUI lacks a function that `function_for` needs for an `attention_backend`."""
    if name in KERNELS:
        needed = [_FUNCTIONS[name]] if name in _FUNCTIONS else [_DECORATOR, _FUNCTIONS[NATIVE.name]]
        gone = names.missing(f"{_MODULE}.{function}" for function in needed)
        names.require(gone, f"attention_backend={name!r}", "choose 'auto'")


def backend_selected_by(override: Any) -> str | None:
    """Return the `attention_backend` that an override selects, if it is that of ModelAttentionBackend.

    ComfyUI's patcher makes such an override, which does nothing but call one kernel.
    """
    if not inspect.isfunction(override) or (override.__module__, override.__name__) != _SELECTING_OVERRIDE:
        return None
    kernel, *others = [cell.cell_contents for cell in override.__closure__ or ()] or [None]
    return None if others else _kernel_name(kernel)


def foreign_override(transformer_options: Mapping[str, Any]) -> Function | None:
    """Return a node's override of attention, unless it only selects a kernel of the table."""
    override = transformer_options.get(OVERRIDE)
    return None if override is None or backend_selected_by(override) else override


def name_in_use(
    attention_backend: str, transformer_options: Mapping[str, Any], layers: Iterable[nn.Module] = ()
) -> str:
    """Name the kernel that a forward of these layers uses, as in "sage", unless a trial replaces it."""
    if override := foreign_override(transformer_options):
        function_name = describe(override).partition(" ")[0].lower()
        return SAGE.name if SAGE.name in function_name else "a node's attention"
    if selected := backend_selected_by(transformer_options.get(OVERRIDE)):
        return selected
    name = attention_backend
    if name == "auto":
        function = default_function().__name__
        name = INT8.name if function == _INT8_FUNCTION else function.removeprefix("attention_")
    # In newer ComfyUI, a layer holds the kernel that the model's file prefers.
    preferred = {_kernel_name(vars(layer).get("function")) for layer in layers} - {None, name}
    return " and ".join([*sorted(filter(None, preferred)), name])


def _kernel_name(function: Any) -> str | None:
    """Return the table's name for one of ComfyUI's attention functions, or for our wrapper of it."""
    name = getattr(function, "__name__", "")
    return (
        _KERNEL_NAMES[name]
        if name in _KERNEL_NAMES and function is vars(names.find(_MODULE)).get(name)
        else None
    )


@functools.cache
def function_for(name: str) -> Function:
    """Return the kernel that an `attention_backend` names, with the signature of ComfyUI's own.

    It does not ask ComfyUI's registry, which has xformers only if that is the default, and which holds our
    wrappers in a worker.
    """
    if name == "auto":
        return _automatic_function()
    kernel, scope = KERNELS[name], vars(names.find(_MODULE))
    if kernel is XFORMERS:  # ComfyUI imports it only if it is the default.
        importlib.import_module(kernel.module)
        scope["xformers"] = sys.modules["xformers"]
    if own := stock_functions().get(_INT8_FUNCTION if kernel is INT8 else _FUNCTIONS.get(name, "")):
        return own
    assert kernel.function is not None
    return scope[_DECORATOR](_with_comfyui_signature(kernel.function, function_for(NATIVE.name)))


@functools.cache
def fastest() -> FastestAttention:
    """Return this process's choice between ComfyUI's default kernel and the other exact ones."""
    stock = _stock_default()

    def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        keywords: dict[str, Any] = {} if scale is None else {"scale": scale}
        inputs = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return stock(*inputs, q.shape[2], skip_reshape=True, skip_output_reshape=True, **keywords).transpose(
            1, 2
        )

    return FastestAttention(attention)


def _automatic_function() -> Function:
    """Return the kernel that a flag names. With no flag, long calls go to the fastest exact one."""
    from comfy.cli_args import args

    stock, decorate = _stock_default(), vars(names.find(_MODULE)).get(_DECORATOR)
    is_by_flag = args.use_pytorch_cross_attention or _KERNEL_NAMES.get(stock.__name__) not in _UNFLAGGED
    if is_by_flag or decorate is None:
        return stock
    chosen = _with_comfyui_signature(fastest(), stock)

    def attention(q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A node's override may pass calls on, and its probes compare calls of unlike sizes.
        is_overridden = OVERRIDE in (kwargs.get("transformer_options") or ())
        return (stock if is_overridden or k.shape[-2] < MIN_TOKENS else chosen)(q, k, *args, **kwargs)

    return decorate(attention)


@functools.cache
def _stock_default() -> Function:
    """Return the default kernel as it was before `replace_functions`, and before any node's patch."""
    return default_function()


def _with_comfyui_signature(kernel: Attention, fallback: Function) -> Function:
    """Adapt a kernel that ComfyUI lacks. Calls with a mask, or with fewer heads of keys, go to `fallback`."""

    def attention(q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs.get("mask") is not None or kwargs.get("enable_gqa"):
            return fallback(q, k, v, heads, *args, **kwargs)
        if kwargs.get("skip_reshape"):
            q, k, v = [x.transpose(1, 2) for x in (q, k, v)]
        else:
            q, k, v = [x.reshape(*x.shape[:2], -1, q.shape[2] // heads) for x in (q, k, v)]
        output = kernel(q, k, v, kwargs.get("scale"))
        return output.transpose(1, 2) if kwargs.get("skip_output_reshape") else output.flatten(2)

    return attention


# ComfyUI's functions, and the places that hold them.


def default_function() -> Function:
    """Return the kernel that ComfyUI has chosen by its flags."""
    from comfy.ldm.modules.attention import get_attention_function

    return get_attention_function("optimized")


@functools.cache
def stock_functions() -> Mapping[str, Function]:
    """Return ComfyUI's attention functions by name, as they were before `replace_functions`."""
    scope = vars(names.find(_MODULE))
    return {name: x for name, x in scope.items() if name.startswith("attention") and callable(x)}


def is_dense(function: Function) -> bool:
    """Whether this is one of ComfyUI's kernels for which neither a token's place nor a head's matters."""
    return function.__name__ in _DENSE


def default_globals() -> list[tuple[dict[str, Any], str]]:
    """Return each global that holds the default kernel in one of ComfyUI's modules: its scope and name."""
    return [(scope, name) for scope in rebinding.scopes() for name in _DEFAULT_NAMES if name in scope]


def replace_functions(wrappers: Mapping[Function, Function]) -> None:
    """Put each wrapper in the place of its function, in ComfyUI's modules and in its registry of kernels."""
    stock_functions()
    _stock_default()
    rebinding.replace_functions(wrappers, names.find(f"{_MODULE}.REGISTERED_ATTENTION_FUNCTIONS", {}))


# A call of one of those functions.


def is_nested(kwargs: Mapping[str, Any]) -> bool:
    """Whether a call with these keywords has already passed the override, inside another such call."""
    return "_inside_attn_wrapper" in kwargs


class AttentionCall:
    """One call, which can be made again with other tensors, passed as the model passed its own."""

    def __init__(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self._positional, self._more = function, len(args), args[len(_PARAMETERS) :]
        self._values = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
        # Newer ComfyUI hands over the three in containers, so that a kernel can free them early.
        self._container = None if isinstance(self._values["q"], Tensor) else type(self._values["q"])
        self._options: Mapping[str, Any] = self._values.get("transformer_options") or {}
        self.heads: int = self._values["heads"]
        self.scale: float | None = self._values.get("scale")
        self.has_heads_first = bool(self._values.get("skip_reshape"))
        self.returns_heads_first = bool(self._values.get("skip_output_reshape"))

    @property
    def override(self) -> Function | None:
        """The function by which a node replaces attention with code of its own."""
        return foreign_override(self._options)

    @property
    def run(self) -> tuple[Hashable, ...]:
        """The ids of the conditions, which are new for each run of a sampler. Empty outside a sampler."""
        return tuple(ids_of_conditions(self._options))

    @property
    def block_index(self) -> int | None:
        return self._options.get("block_index")

    def preferred_functions(self) -> Iterator[Function]:
        """In newer ComfyUI, a module among the arguments holds the kernel that the model's file prefers."""
        modules = (x for x in self._values.values() if isinstance(x, nn.Module))
        return (x for module in modules for x in vars(module).values() if callable(x))

    def take_tensors(self) -> list[Any]:
        """Return the queries, keys, values and mask, and keep no reference to the first three."""
        q, k, v = map(self._values.pop, _INPUTS)
        return [*((x.take() for x in (q, k, v)) if self._container else (q, k, v)), self._values.get("mask")]

    def with_tensors(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, heads: int) -> Tensor:
        """Make the call with these tensors, which are laid out as the model's own were."""
        inputs = [self._container(x) for x in (q, k, v)] if self._container else (q, k, v)
        values = self._values | dict(zip(_INPUTS, inputs, strict=True), heads=heads)
        values |= {"mask": mask} if "mask" in values else {}
        args = list(map(values.pop, _PARAMETERS[: self._positional]))
        return self.function(*args, *self._more, **values)

    def with_override(self, override: Function | None) -> "AttentionCall":
        """Return the same call under another override, or under none."""
        call, options = copy.copy(self), {name: x for name, x in self._options.items() if name != OVERRIDE}
        call._options = options | {OVERRIDE: override} if override else options
        call._values = self._values | {"transformer_options": call._options}
        return call

    def through(self, override: Function, dense: Function, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Hand the call to an override as ComfyUI would, with `dense` for its own kernel."""
        return override(dense, q, k, v, **self._values)

    def kernel(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Make the call with (B, L, H, D) tensors, and return one."""
        heads = q.shape[2]
        q, k, v = [x.transpose(1, 2) if self.has_heads_first else x.flatten(2) for x in (q, k, v)]
        output = self.with_tensors(q, k, v, mask, heads)
        return output.transpose(1, 2) if self.returns_heads_first else torch.unflatten(output, 2, (heads, -1))


# Self-attention layers.


@functools.cache
def attends_in_8_bits(attention_backend: str) -> bool:
    """Whether this process does. Whoever has SageAttention uses it, by a flag or by a node."""
    is_chosen = is_8_bit(name_in_use(attention_backend, {}))
    return is_chosen or (attention_backend == "auto" and SAGE.is_installed())
