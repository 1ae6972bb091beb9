"""Wan Animate 2.

It attends frame by frame, each time to the whole video's keys and one frame of the pose's. Ulysses would send
those again for each frame, so its self-attention stays split by head from start to end. By the input exchange
the keys are whole instead, and the queries and the output stay split by token.
"""

import dataclasses
import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from wan_sp.nodes.families.family import AttentionNames, CurrentForward, Function, Rebinding
from wan_sp.nodes.families.wan import WAN
from wan_sp.sp_backend.collectives import resized
from wan_sp.sp_backend.sharded.heads import head_sharding, split_by_head, split_by_token
from wan_sp.sp_backend.sharded.tensor import from_share, is_split, share_of

_CODE = "comfy.ldm.wan.model_animate2"
_ATTENTION = f"{_CODE}.WanAnimate2SelfAttention"
_CACHE_LAYOUTS = ("comfy.quant_ops.TensorWiseINT8Layout", "comfy.quant_ops.TensorCoreConvRotW4A4Layout")


def _start_input_exchange(current: CurrentForward, attention: Any, x: Any) -> bool:
    return bool((context := current()) and context.start_input_exchange(attention.q, x))


def _projections_by_head(current: CurrentForward, stock: Function) -> Function:
    """Wrap a method that returns keys and values, perhaps with queries."""

    @functools.wraps(stock)
    def project(attention: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_by_head = is_split(x) and not _start_input_exchange(current, attention, x)
        tensors = stock(attention, x, *args, **kwargs)
        return split_by_head(tensors, x.sharding.group) if is_by_head else tensors

    return project


def _split_buffers(current: CurrentForward, stock: Function) -> Function:
    """Wrap the method that is given whole buffers, in which it puts the keys, the values and the output."""
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def forward_gen(attention: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(attention, x, *args, **kwargs)

        def own_heads(whole: Tensor) -> Tensor:
            group = x.sharding.group
            sharding = head_sharding(attention.num_heads, group, whole.shape[2] // attention.num_heads)
            return from_share(
                whole.new_empty(resized(whole.shape, 2, sharding.counts[group.rank])), 2, sharding
            )

        if is_split(x) and (buffers := call.arguments.get("buffers")):
            if _start_input_exchange(current, attention, x):
                call.arguments["buffers"] = *buffers[:2], torch.empty_like(x, dtype=buffers[2].dtype)
            else:
                call.arguments["buffers"] = tuple(map(own_heads, buffers))
        return stock(*call.args, **call.kwargs)

    return forward_gen


def _output_by_token(current: CurrentForward, stock: Function) -> Function:
    """Wrap the method that gets attention's output, before any patch and the last linear layer."""

    @functools.wraps(stock)
    def _attn1_patch(attention: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if is_split(x) and x.axis == 2 and (context := current()):
            x = split_by_token(x, context.sharding_of(x.shape[1]))
        return stock(attention, x, *args, **kwargs)

    return _attn1_patch


def _cached_pose_on_shares(current: CurrentForward, stock: Function) -> Function:
    """Wrap the method that starts to upload a block's cached pose tokens, into a whole buffer."""

    @functools.wraps(stock)
    def prefetch(cache: Any, index: int, device: torch.device, dtype: torch.dtype) -> None:
        if not is_split(tokens := cache.slot["blocks"].get(index)):
            stock(cache, index, device, dtype)
        elif index not in cache._pending:
            cache._pending[index] = tokens.to(device), None  # There is no stream to wait for.

    return prefetch


def _quantize_on_shares(current: CurrentForward, stock: Function) -> Function:
    """Wrap a layout's `quantize`. The cache calls it on (S, C) tokens, to rotate and scale each alone."""
    always_rotates = "convrot" not in inspect.signature(stock).parameters

    @functools.wraps(stock)
    def quantize(layout: type, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_by_row = kwargs.get("convrot", always_rotates) and not kwargs.get("stochastic_rounding")
        if not (_are_split_rows(x) and is_by_row):
            return stock(layout, x, *args, **kwargs)
        data, params = stock(layout, x.share, *args, **kwargs)
        data, scale = (from_share(each, 0, x.sharding) for each in (data, params.scale))
        return data, dataclasses.replace(params, scale=scale, orig_shape=tuple(x.shape))

    return quantize


def _dequantize_on_shares(current: CurrentForward, stock: Function) -> Function:
    @functools.wraps(stock)
    def dequantize(layout: type, data: Any, params: Any) -> Tensor:
        if not (_are_split_rows(data) and is_split(params.scale)):
            return stock(layout, data, params)
        shape = len(data.share), params.orig_shape[1]
        own = dataclasses.replace(params, scale=share_of(params.scale, 0, data.sharding), orig_shape=shape)
        return from_share(stock(layout, data.share, own), 0, data.sharding)

    return dequantize


def _are_split_rows(x: Any) -> bool:
    return is_split(x) and (x.ndim, x.axis) == (2, 0) and all(x.sharding.counts)


ANIMATE_2 = WAN._replace(
    code=_CODE,
    mark="",  # Its files are like any other Wan's.
    self_attention=AttentionNames(
        "self_attn",
        "num_heads",
        ["q", "k", "v"],
        ["qkv", "kv", "forward_pose", "forward_gen"],
        is_staged=False,
    ),
    rebindings=[
        *WAN.rebindings,
        Rebinding(f"{_ATTENTION}.qkv", _projections_by_head),
        Rebinding(f"{_ATTENTION}.kv", _projections_by_head),
        Rebinding(f"{_ATTENTION}.forward_gen", _split_buffers),
        Rebinding(f"{_ATTENTION}._attn1_patch", _output_by_token),
        Rebinding(f"{_CODE}.PoseBranchCache.prefetch", _cached_pose_on_shares),
        *(Rebinding(f"{layout}.quantize", _quantize_on_shares) for layout in _CACHE_LAYOUTS),
        *(Rebinding(f"{layout}.dequantize", _dequantize_on_shares) for layout in _CACHE_LAYOUTS),
    ],
    split_widths=lambda model: 18,  # With the pose's tokens, keys and values, and the buffers.
    whole_widths=3,  # The model's own buffers, which lie unused under Ulysses.
    key_widths=9,  # With the pose's.
)
