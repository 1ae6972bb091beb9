"""Wrappers for the functions of ComfyUI's layers. Each is the stock function unless tokens are split.

Compiled blocks hold only plain tensors, so the wrappers step aside while Dynamo traces them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.worker.split.context import current_context
from wan_sp.sp_backend.collectives import all_gather
from wan_sp.sp_backend.sharded.heads import origin_of, split_by_token
from wan_sp.sp_backend.sharded.rules import token_wise
from wan_sp.sp_backend.sharded.tensor import gathered, is_split, shard, sharded_among
from wan_sp.sp_backend.torch_internals import forward_hooks

Function = Callable[..., Any]

_NVFP4_RANGE = 448 * 6
"""The largest scale of a group, in e4m3, times the largest value, in e2m1."""


def split_block_input(
    joined_text: str, block: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, Any] | None:
    """A pre-hook that splits the residual stream, which is a block's first argument, or the first of those.

    Blocks add to it in place, so a plain one would be gathered into. So would a text that joins it, which
    comes under the keyword `joined_text`.
    """
    if (context := current_context()) is None:
        return None
    context.blocks_run += 1
    name = next(iter(kwargs), "")
    first: Any = args[0] if args else kwargs.get(name)
    x, *others = first if type(first) is tuple and first else [first]
    if sharding := context.sharding_for(x, is_block_input=True):
        context.block_lengths.add(len(sharding))
        x = shard(x, x.ndim - 2, sharding)
        first = (x, *others) if type(first) is tuple else x
        args, kwargs = ((first, *args[1:]), kwargs) if args else (args, kwargs | {name: first})
    text = kwargs.get(joined_text)
    if is_split(x) and type(text) is Tensor and text.ndim == 3:
        kwargs = kwargs | {joined_text: shard(text, 1, context.sharding_of(text.shape[1]))}
    return args, kwargs


def end_block(block: nn.Module, args: Any, output: Any) -> None:
    """A hook that notes whether a block has returned split tokens, and counts its gathers."""
    if context := current_context():
        context.has_split |= any(map(is_split, sharded_among(output)))
        context.keep_gathers()


def linear_on_shares(stock: Function) -> Function:
    """Wrap a linear layer's forward: it splits what is as long as the video, and runs on plain shares."""

    @functools.wraps(stock)
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not args:
            return stock(layer, *args, **kwargs)
        context = current_context()
        if context and (whole := context.whole_inputs.result(context, layer, args[0])) is not None:
            return whole
        return _on_shares(stock, layer, *args, **kwargs)

    return forward


def fused_linear_on_shares(stock: Function) -> Function:
    """Wrap `linear_input_act`, which goes round the layer's forward if its weights are int8."""

    @functools.wraps(stock)
    def linear_input_act(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # With other weights it calls the layer, and a node's patch of that may mix tokens.
        if torch.compiler.is_compiling() or not args or is_patched(layer):
            return stock(layer, *args, **kwargs)
        return _on_shares(stock, layer, *args, **kwargs)

    return linear_input_act


def is_patched(layer: nn.Module) -> bool:
    """Whether a call of this linear layer runs other code than its class's forward."""
    return (
        not is_wrapped_linear(type(layer).forward) or "forward" in vars(layer) or bool(forward_hooks(layer))
    )


def is_wrapped_linear(forward: Function) -> bool:
    return getattr(forward, "__code__", None) is _LINEAR_CODE


_LINEAR_CODE = linear_on_shares(len).__code__


def _on_shares(stock: Function, layer: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    context, function = current_context(), functools.partial(stock, layer)
    if context is None or not context.may_split:
        return function(gathered(x), *args, **kwargs)
    if sharding := context.sharding_for(x, is_widened=layer.out_features > layer.in_features):
        x = shard(x, x.ndim - 2, sharding)
    elif is_split(x) and x.axis == x.ndim - 1 and x.ndim == 2 and (tokens := origin_of(x, 0)):
        x = split_by_token(x[None], tokens)[0]  # A node's attention has left its output split by head.
    if not is_split(x) or x.axis == x.ndim - 1:
        return function(gathered(x), *args, **kwargs)
    context.is_in_layer = True  # Not by `having`, which would cost six more calls in each layer.
    try:
        return token_wise(function, x, (x, *args), kwargs)
    finally:
        context.is_in_layer = False


def nvfp4_with_shared_scale(stock: Function) -> Function:
    """Wrap nvfp4's `quantize`. Given no scale, it takes one from the largest value of all the tokens."""

    @torch.compiler.disable
    def shared_scale(x: Tensor) -> Tensor | None:
        context = current_context()
        if not (context and context.is_in_layer and context.shares_nvfp4_scale) or context.is_in_kernel:
            return None
        least, most = torch.aminmax(x)
        largest = torch.maximum(most, -least).reshape(1)
        return all_gather(largest, [1] * context.group.size, 0, context.group).amax() / _NVFP4_RANGE

    @functools.wraps(stock)
    def quantize(cls: type, tensor: Tensor, scale: Any = None, *args: Any, **kwargs: Any) -> Any:
        return stock(cls, tensor, shared_scale(tensor) if scale is None else scale, *args, **kwargs)

    return quantize
