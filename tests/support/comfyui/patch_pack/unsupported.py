"""Patches that work in one process, and that wan-sp may refuse."""

import socket
import threading

import comfy.ldm.wan.model as wan
import torch

from .kernels import copy_by_pointer
from .layers import during_forward
from .registry import after_forward, inside_blocks, network, override_attention, patch, replace_forward


@patch
def override_that_keeps_state(model, _):
    last = {}

    def blend_with_last(attention, q, *rest, **options):
        output = attention(q, *rest, **options)
        previous, last[output.shape] = last.get(output.shape, output), output
        return output + previous

    override_attention(model, blend_with_last)


@patch
def replaced_attention_that_keeps_state(model, _):
    stock, calls = wan.optimized_attention, []

    def count_calls(q, *rest, **options):
        calls.append(1)
        return stock(q * len(calls) ** 0.5, *rest, **options)

    during_forward(model, wan, "optimized_attention", count_calls)


@patch
def override_that_mixes_heads(model, _):
    def roll_heads(attention, q, k, v, heads, **options):
        return attention(q, k, v, heads, **options).unflatten(2, (heads, -1)).roll(1, 2).flatten(2)

    override_attention(model, roll_heads)


@patch
def lock_in_the_model(model, _):
    lock = threading.Lock()

    def under_lock(x):
        with lock:
            return x * 0.5

    inside_blocks(model, under_lock)


@patch
def socket_in_the_model(model, _):
    ours, theirs = socket.socketpair()

    def ask_socket(x):
        ours.send(b"\2")
        return x / theirs.recv(1)[0]

    inside_blocks(model, ask_socket)


@patch
def weight_edited_by_the_node(model, _):
    network(model).blocks[1].ffn[0].weight.data.mul_(0.5)


@patch
def weight_written_in_the_forward(model, _):
    def decay_weight(self, x):
        self[0].weight.data.mul_(0.9)
        return type(self).forward(self, x)

    replace_forward(model, "ffn", decay_weight)


@patch
def raw_kernel_in_the_feed_forward(model, _):
    def through_pointer(self, x):
        return self[2](copy_by_pointer(self[0](x)).relu())

    replace_forward(model, "ffn", through_pointer)


@patch
def block_run_by_a_wrapper(model, _):
    layers = network(model)

    def run_a_block(output):
        tokens = torch.linspace(-1, 1, 4 * layers.dim).view(1, 4, -1)
        e, freqs = torch.zeros(1, 1, 6, layers.dim), layers.rope_encode(1, 4, 4, dtype=tokens.dtype)
        return output + layers.blocks[0](tokens, e=e, freqs=freqs, context=tokens).std()

    after_forward(model, run_a_block)


@patch
def forget_the_file(model, _):
    """As a loader that builds its model from a state dict does."""
    model.cached_patcher_init = None
