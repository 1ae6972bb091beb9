"""Patches that call an attention kernel themselves, as KJNodes' memory-efficient Sage does."""

import comfy.ldm.flux.math
import torch

from .registry import patch, replace_forward

CALLS = []


def raw(x):
    """A kernel in C++ takes a tensor's memory so, which a split one does not have."""
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))


def in_8_bits(x):
    """With a scale for each head's 16 neighbouring tokens, so that their order matters."""
    scales = [block.abs().amax((1, 3), keepdim=True).expand_as(block) / 127 for block in x.split(16, 1)]
    return x + torch.cat(scales, 1)  # As far as rounding would move it, but with no steps.


def consuming_kernel(qkv, dtype):
    q, k, v = qkv
    qkv.clear()
    k.sub_(k.mean(1, keepdim=True))
    q, k, v = (x.transpose(1, 2) for x in (raw(q), in_8_bits(raw(k)), in_8_bits(raw(v))))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous().to(dtype)


def heads_first_kernel(q, k, v, is_causal=False):
    return consuming_kernel([x.transpose(1, 2) for x in (q, k, v)], q.dtype).transpose(1, 2)


def counting_kernel(q, k, v):
    CALLS.append(1)
    return heads_first_kernel(*(torch.from_numpy(x.numpy()) for x in (q, k, v))) * (1 + len(CALLS) / 100)


def scale_in_place(q, k, v):
    """It only looks like a kernel."""
    k.mul_(0.5)
    return v


def use_in_wan(model, attend):
    def projected(layer, x, context):
        inputs = layer.norm_q(layer.q(x)), layer.norm_k(layer.k(context)), layer.v(context)
        return [each.unflatten(2, (layer.num_heads, -1)) for each in inputs]

    def self_attention(layer, x, freqs, **_):
        q, k, v = projected(layer, x, x)
        return layer.o(attend(*comfy.ldm.flux.math.apply_rope(q, k, freqs), v).flatten(2))

    def cross_attention(layer, x, context, **_):
        return layer.o(attend(*projected(layer, x, context)).flatten(2))

    replace_forward(model, "self_attn", self_attention)
    replace_forward(model, "cross_attn", cross_attention)


@patch
def direct_kernel(model, _):
    def attend(*inputs):
        scale_in_place(*inputs)
        return consuming_kernel(list(inputs), inputs[0].dtype)

    use_in_wan(model, attend)


@patch
def direct_kernel_that_keeps_state(model, _):
    CALLS.clear()
    use_in_wan(model, lambda *inputs: counting_kernel(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2))


@patch
def direct_kernel_in_h3(model, _):
    def attention(layer, x, **_):
        q, k, v = layer.qkv_proj(x).view(1, len(x), 3, layer.heads, -1).unbind(2)
        inputs = (each.transpose(1, 2) for each in (layer.q_norm(q), layer.k_norm(k), v))
        return layer.out_proj(heads_first_kernel(*inputs, is_causal=False)[0].transpose(0, 1).flatten(1))

    replace_forward(model, "attn", attention)
