"""Run a call of one of ComfyUI's attention functions on split tokens. Its kernel gets plain tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.mirror.stand_ins import Interrupted, describe
from wan_sp.nodes.worker.split.context import ForwardContext, current_context
from wan_sp.nodes.worker.split.probes import Site
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.sharded import attention as sharded
from wan_sp.sp_backend.sharded.tensor import gathered, is_split

Function = Callable[..., Any]

_PARAMETERS = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_TENSORS = ("q", "k", "v", "mask")
_OVERRIDE = "optimized_attention_override"
_IS_NESTED = "_inside_attn_wrapper"
"""The keyword that ComfyUI adds once a call has passed the override."""

_dense_kernels: set[Function] = set()
"""Our wrappers of the kernels for which neither a token's place nor a head's matters."""


def split_aware(
    stock: Function, kernel_named: Callable[[str], Function] | None = None, is_foreign: bool = False
) -> Function:
    """Wrap an attention function. The default has `kernel_named`, by which the settings replace it."""

    @functools.wraps(stock)
    def attention(*args: Any, **kwargs: Any) -> Any:
        context = current_context()
        if context is None or _IS_NESTED in kwargs:
            return stock(*args, **kwargs)
        function = kernel_named(context.attention) if kernel_named and context.attention != "auto" else stock
        context.attentions_run += 1
        if context.is_in_kernel or context.group.size == 1:
            return function(*args, **kwargs)
        return _run(context, _Call(function, args, kwargs, is_foreign))

    wrapper = torch.compiler.disable(attention)
    # Nodes call ComfyUI's `__wrapped__` to go round the override.
    wrapper.__wrapped__ = stock if is_foreign else getattr(stock, "__wrapped__", stock)
    if not is_foreign:
        _dense_kernels.add(wrapper)
    return wrapper


class _Call:
    """One call, which can be made again with other tensors, passed as the model passed its own."""

    def __init__(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], is_foreign: bool
    ) -> None:
        self._function, self._positional, self._more = function, len(args), args[len(_PARAMETERS) :]
        self._values = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
        # Newer ComfyUI hands over the three in containers, so that a kernel can free them early.
        self._container = None if isinstance(self._values["q"], Tensor) else type(self._values["q"])
        self._is_foreign = is_foreign
        self.heads: int = self._values["heads"]
        self.has_heads_first = bool(self._values.get("skip_reshape"))
        self.returns_heads_first = bool(self._values.get("skip_output_reshape"))
        self.options: Mapping[str, Any] = self._values.get("transformer_options") or {}

    def take_tensors(self) -> list[Any]:
        """Return the queries, keys, values and mask, and keep no reference to them."""
        q, k, v = (self._values.pop(name) for name in _TENSORS[:3])
        return [*((x.take() for x in (q, k, v)) if self._container else (q, k, v)), self._values.get("mask")]

    def foreign_code(self) -> Any:
        """Return any code other than ComfyUI's dense kernels that this call may run."""
        if self._is_foreign:
            return self._function
        # In newer ComfyUI, a module among the arguments holds the kernel that the model's file prefers.
        modules = (x for x in self._values.values() if isinstance(x, nn.Module))
        held = (x for module in modules for x in vars(module).values() if callable(x))
        preferred = (x for x in held if x not in _dense_kernels)
        return self.options.get(_OVERRIDE) or next(preferred, None)

    def with_tensors(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, heads: int) -> Tensor:
        inputs = [self._container(x) for x in (q, k, v)] if self._container else (q, k, v)
        values = self._values | dict(zip(_TENSORS, inputs, strict=False), heads=heads)
        values |= {"mask": mask} if "mask" in values else {}
        args = [values.pop(name) for name in _PARAMETERS[: self._positional]]
        return self._function(*args, *self._more, **values)

    def kernel(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """The call as a function of (B, L, H, D) tensors."""
        heads = q.shape[2]
        q, k, v = (x.transpose(1, 2) if self.has_heads_first else x.flatten(2) for x in (q, k, v))
        output = self.with_tensors(q, k, v, mask, heads)
        return output.transpose(1, 2) if self.returns_heads_first else output.unflatten(2, (heads, -1))


def _run(context: ForwardContext, call: _Call) -> Tensor:
    tensors = call.take_tensors()
    if context.replay:
        tensors = context.replay.attention_inputs(tensors)
    with context.having(is_in_kernel=True, trace=None):
        output = _attend(context, call, *tensors)
    context.whole_inputs.end()
    context.keep_gathers()
    if context.trace:
        context.trace.note_attention(tensors, output)
    return context.replay.attention_output(output) if context.replay else output


def _attend(
    context: ForwardContext, call: _Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    if not any(map(is_split, (q, k, v))) or q.ndim != 3 + call.has_heads_first:
        if not is_split(q) and q.shape[-2] >= context.video_tokens and q.shape[-2] % context.frame_size == 0:
            context.on_gather()  # Nothing has split the video's tokens, so every rank does all the work.
        return call.with_tensors(gathered(q), gathered(k), gathered(v), gathered(mask), call.heads)
    if call.has_heads_first:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    else:  # Keys and values may have fewer heads, and may come with a dimension for them.
        q, k, v = (x.flatten(2).unflatten(2, (-1, q.shape[2] // call.heads)) for x in (q, k, v))
    if (code := call.foreign_code()) is None:
        output = sharded.attend(call.kernel, q, k, v, mask, context.fp8_exchange)
    else:
        output = _attend_foreign(context, Site(call.kernel, describe(code), call.options), q, k, v, mask)
    if not (is_split(q) or context.is_long(q.shape[1])):
        output = context.gather_few(output)  # It goes back to a stream that every rank has, such as sound.
    return output.transpose(1, 2) if call.returns_heads_first else output.flatten(2)


def _attend_foreign(
    context: ForwardContext, site: Site, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """Take the cheapest way that the probes allow: no exchange, whole heads in true order, or a gather."""
    queries, keys = sharded.token_sharding(q), sharded.token_sharding(k) or sharded.token_sharding(v)
    is_by_query = bool(queries and not keys and context.prober.treats_queries_alone(site, q, k, queries))
    context.whole_inputs.note_probe(is_by_query)
    if is_by_query:
        return sharded.attend_by_query(site.kernel, q, k, v, mask)
    if (
        (queries or keys)
        and sharded.can_split_heads(q, k, v)
        and context.prober.treats_heads_alone(site, q, k)
    ):
        return _attend_by_head(site.kernel, q, k, v, mask, context.fp8_exchange)
    with context.having(blamed=site.name):
        return sharded.attend_whole(site.kernel, q, k, v, mask)


def _attend_by_head(
    kernel: sharded.Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, in_fp8: bool
) -> Tensor:
    """A node's code may end the forward. All ranks must then end it together, with no exchange in flight."""
    endings: list[BaseException | None] = []

    def until_ended(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if not any(endings):
            try:
                endings.append(None)
                return kernel(q, k, v, mask)
            except (Interrupted, UnsupportedError) as ending:
                endings.append(ending)
        return q

    output = sharded.attend_by_head(until_ended, q, k, v, mask, in_fp8)
    if not endings:  # This rank had no head.
        q, k, v = (x.new_zeros(*x.shape[:2], 1, x.shape[3]) for x in (q, k, v))
        until_ended(q, k, v, None)
    for ending in filter(None, endings):
        raise ending
    return output
