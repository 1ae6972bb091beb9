"""Run a call of one of ComfyUI's attention functions on split tokens. Its kernel gets plain tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wan_sp.nodes.comfy.attention import AttentionCall, function_for, is_nested
from wan_sp.nodes.comfy.sparse_attention import SparseOverride
from wan_sp.nodes.mirror.stand_ins import Interrupted, describe
from wan_sp.nodes.worker.split.attention_state import as_one_call
from wan_sp.nodes.worker.split.context import ForwardContext, current_context
from wan_sp.nodes.worker.split.probes import Site
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.sharded import attention as sharded
from wan_sp.sp_backend.sharded.few_queries import attend_to_own_keys, has_few_queries
from wan_sp.sp_backend.sharded.heads import attend_to_own_heads, is_split_by_head, split_alike_by_head
from wan_sp.sp_backend.sharded.tensor import gathered, is_split

Function = Callable[..., Any]

_dense_kernels: set[Function] = set()
"""Our wrappers of the kernels for which neither a token's place nor a head's matters."""


def split_aware(stock: Function, is_default: bool = False, is_foreign: bool = False) -> Function:
    """Wrap an attention function, so that it takes split tokens.

    The default one gives way to the kernel that the settings name. A foreign one is probed before it is
    given only some tokens or heads.
    """

    @functools.wraps(stock)
    def attention(*args: Any, **kwargs: Any) -> Any:
        context = current_context()
        if context is None or is_nested(kwargs):
            return stock(*args, **kwargs)
        function = function_for(context.attention) if is_default else stock
        context.attentions_run += 1
        if context.is_in_kernel:
            return function(*args, **kwargs)
        with as_one_call():
            if context.group.size == 1:
                return function(*args, **kwargs)
            return _run(context, AttentionCall(function, args, kwargs), is_foreign)

    wrapper = torch.compiler.disable(attention)
    # Nodes call ComfyUI's `__wrapped__` to go round the override.
    wrapper.__wrapped__ = stock if is_foreign else getattr(stock, "__wrapped__", stock)
    if not is_foreign:
        _dense_kernels.add(wrapper)
    return wrapper


def _foreign_code(call: AttentionCall) -> Function | None:
    """Return any code other than ComfyUI's dense kernels to which a dense kernel would pass this call."""
    return call.override or next((x for x in call.preferred_functions() if x not in _dense_kernels), None)


def _run(context: ForwardContext, call: AttentionCall, is_foreign: bool) -> Tensor:
    """Attend, and update the forward's records of a compiled block, the input exchange and the gathers."""
    tensors = call.take_tensors()
    if context.replay:
        tensors = context.replay.attention_inputs(tensors)
    with context.having(is_in_kernel=True, trace=None):
        output = _attend(context, call, is_foreign, *tensors)
    context.whole_inputs.end()
    context.keep_gathers()
    if context.trace:
        context.trace.note_attention(tensors, output)
    return context.replay.attention_output(output) if context.replay else output


def _attend(
    context: ForwardContext,
    call: AttentionCall,
    is_foreign: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
) -> Tensor:
    if isinstance(sparse := call.override, SparseOverride):
        beneath = call.with_override(sparse.beneath)

        def dense(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
            return _attend(context, beneath, is_foreign, q, k, v, mask)

        return call.through(sparse.alone, dense, q, k, v)
    if not any(map(is_split, (q, k, v))) or q.ndim != 3 + call.has_heads_first:
        if not is_split(q) and q.shape[-2] >= context.video_tokens and q.shape[-2] % context.frame_size == 0:
            context.on_gather()  # Nothing has split the video's tokens, so every rank does all the work.
        return call.with_tensors(gathered(q), gathered(k), gathered(v), gathered(mask), call.heads)
    if call.has_heads_first:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    else:  # Keys and values may have fewer heads, and may come with a dimension for them.
        by_head = -1, q.shape[2] // call.heads
        q, k, v = [torch.unflatten(x if x.ndim == 3 else x.flatten(2), 2, by_head) for x in (q, k, v)]
    q, k, v = split_alike_by_head(q, k, v)  # A node may have gathered some.
    if (code := call.function if is_foreign else _foreign_code(call)) is None:
        output = _attend_dense(context, call, q, k, v, mask)
    else:
        site = Site(call.kernel, describe(code), call.run, call.block_index)
        output = attend_foreign(context, site, q, k, v, mask)
    if not (is_split(q) or context.is_long(q.shape[1])):
        output = context.gather_few(output)  # It goes back to a stream that every rank has, such as sound.
    return output.transpose(1, 2) if call.returns_heads_first else output.flatten(2)


def _attend_dense(
    context: ForwardContext, call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    if sharded.can_split_heads(q, k, v):
        if is_split_by_head(q, k, v):
            return attend_to_own_heads(call.kernel, q, k, v, gathered(mask), context.fp8_exchange)
        if mask is None and has_few_queries(q, k, v) and call.scale is None:
            return attend_to_own_keys(q, k, v)
    return sharded.attend(call.kernel, q, k, v, mask, context.fp8_exchange)


def attend_foreign(
    context: ForwardContext, site: Site, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """Take the cheapest way that the probes allow: no exchange, whole heads in true order, or a gather."""
    queries, keys = sharded.token_sharding(q), sharded.token_sharding(k) or sharded.token_sharding(v)
    is_by_query = bool(queries and not keys and context.prober.treats_queries_alone(site, q, k, queries))
    context.whole_inputs.note_probe(is_by_query)
    kernel = _refusing_on_error(context, site)
    if is_by_query:
        return sharded.attend_by_query(kernel, q, k, v, mask)
    if (
        (queries or keys)
        and sharded.can_split_heads(q, k, v)
        and context.prober.treats_heads_alone(site, q, k)
    ):
        attend = functools.partial(sharded.attend_by_head, mask=mask, in_fp8=context.fp8_exchange)
        return _ending_together(attend, kernel, q, k, v)
    if is_split_by_head(q, k, v) and context.prober.treats_heads_alone(site, q, k):
        attend = functools.partial(attend_to_own_heads, mask=gathered(mask), in_fp8=context.fp8_exchange)
        return _ending_together(attend, kernel, q, k, v)
    with context.having(blamed=site.name):
        return sharded.attend_whole(site.kernel, q, k, v, mask)


def _refusing_on_error(context: ForwardContext, site: Site) -> sharded.Kernel:
    """Wrap a node's kernel, so that its error refuses the forward once that has ended.

    Each rank gives it other values, so the others may meet no error, and wait for this one's results.
    """

    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        try:
            return site.kernel(q, k, v, mask)
        except torch.OutOfMemoryError:
            raise
        except UnsupportedError as refusal:
            context.refusals.append(str(refusal))
        except Exception as error:  # noqa: BLE001 - if it is stock's too, ComfyUI's process raises it
            context.refusals.append(f"{site.name} raises {error!r} in the workers.")
        return q.new_zeros(*q.shape[:3], v.shape[3])

    return kernel


def _ending_together(attend: Function, kernel: sharded.Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend by head with a node's kernel.

    If that ends the forward with a question, all ranks must end it together, with no exchange in flight.
    """
    endings: list[Interrupted | None] = []

    def until_ended(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if not any(endings):
            try:
                endings.append(None)
                return kernel(q, k, v, mask)
            except Interrupted as ending:
                endings.append(ending)
        return q

    output = attend(until_ended, q, k, v)
    if not endings:  # This rank had no head.
        q, k, v = (x.new_zeros(*x.shape[:2], 1, x.shape[3]) for x in (q, k, v))
        until_ended(q, k, v, None)
    if raised := next(filter(None, endings), None):
        raise raised
    return output
