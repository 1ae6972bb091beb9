"""Patches that work in one process, and that may need it."""

import contextlib
import copy
import itertools
import os
import socket
import sys
import threading
import uuid

import comfy.ldm.wan.model as wan
import comfy.model_management
import einops
import torch

from .carried import for_the_run
from .kernels import copy_by_pointer
from .layers import during_forward
from .registry import (
    after_forward,
    around_forward,
    inside_blocks,
    network,
    override_attention,
    patch,
    replace_forward,
)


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


@patch
def lock_from_the_third_step(model, _):
    """Until then it leaves large tensors in the workers, and its wrapper swaps a layer's method."""
    lock, last, steps = threading.Lock(), {}, itertools.count()

    def blend(x):
        if last["step"] >= 2:
            with lock:
                x = 0.9 * x
        previous, last["x"] = last.get("x", x.repeat(1, 1, 40)), x.repeat(1, 1, 40)
        return x + previous[..., : x.shape[-1]] / 4

    def step(forward, _):
        last["step"], ffn = next(steps) % 3, network(model).blocks[0].ffn
        patched, ffn.forward = ffn.forward, lambda x: 2 * patched(x)
        try:
            return forward()
        finally:
            ffn.forward = patched

    replace_forward(model, "ffn", lambda self, x: type(self).forward(self, x) / 3)
    inside_blocks(model, blend)
    around_forward(model, step)


@patch
def looks_in_sys_modules(model, _):
    inside_blocks(model, lambda x: x / 2 if __name__ in sys.modules else x)


@patch
def fails_in_a_worker(model, _):
    def ask_the_server(x):
        import server

        return x / 2 if server.PromptServer.instance else x

    inside_blocks(model, ask_the_server)


@patch
def replaces_a_helper(model, _):
    management = comfy.model_management
    stock = management.cast_to

    def halved(*args, **kwargs):
        return stock(*args, **kwargs) / 2

    for_the_run(
        model, lambda: setattr(management, "cast_to", halved), lambda: setattr(management, "cast_to", stock)
    )


@patch
def hook_on_all_modules(model, _):
    handles, ffn = [], network(model).blocks[1].ffn
    register = torch.nn.modules.module.register_module_forward_hook

    def halve(layer, _, output):
        return output / 2 if layer is ffn else None

    for_the_run(model, lambda: handles.append(register(halve)), lambda: handles.pop().remove())


@patch
def changes_an_object_in_the_forward(model, _):
    axes = network(model).rope_embedder.axes_dim
    before = list(axes)

    def swap(x):
        axes[:] = before[0] + 2, before[1] - 2, before[2]
        return x

    for_the_run(model, lambda: None, lambda: axes.__setitem__(slice(None), before))
    inside_blocks(model, swap)


@patch
def subclass_of_the_patcher(model, _):
    class Halving(type(model)):
        def patch_weight_to_device(self, key, *args, **kwargs):
            if key.endswith("blocks.1.ffn.0.weight"):
                self.patches[key] = [
                    (1.0, ("diff", (torch.full(self.model_state_dict()[key].shape, 0.02),)), 1.0, None, None)
                ]
            return super().patch_weight_to_device(key, *args, **kwargs)

    model.__class__, model.patches_uuid = Halving, uuid.uuid4()


@patch
def replaces_the_model(model, _):
    other = copy.copy(network(model))
    other._modules = other._modules | {"blocks": other.blocks[:-1]}
    model.add_object_patch("diffusion_model", other)


class _OfOneProcess:
    def __reduce__(self):
        return int, ("no number",)


@patch
def makes_what_cannot_return(model, _):
    made = []
    inside_blocks(model, lambda x: made.append(_OfOneProcess()) or x / len(made) ** 0.1)


@patch
def writes_to_its_state_and_then_locks(model, _):
    lock, state = threading.Lock(), {}

    def add_up(x):
        if "sum" not in state:
            state.update(sum=x.new_ones(2**17), tokens=x.clone(), rows=x.clone(), calls=0)
        state["sum"].add_(1)
        state["tokens"].mul_(0.5).add_(x)
        state["rows"][:, 1:3].add_(1)  # On the ranks that gathers it.
        state["calls"] += 1
        with lock if state["calls"] > 5 else contextlib.nullcontext():
            return (x + state["tokens"] + state["rows"]) / state["sum"][0]

    inside_blocks(model, add_up)


@patch
def one_value_edited_by_the_node(model, _):
    network(model).blocks[1].ffn[0].weight.data[100, 50] += 30


@patch
def weight_replaced_by_the_node(model, _):
    weight = network(model).blocks[1].ffn[0].weight
    weight.data = weight.data.flip(0)


@patch
def replaces_a_function_of_a_library(model, _):
    """The function is called by way of the library, as comfy-kitchen's and SageAttention's are."""
    stock = einops.reduce

    def negated(*args):
        return -stock(*args)

    for_the_run(model, lambda: setattr(einops, "reduce", negated), lambda: setattr(einops, "reduce", stock))
    inside_blocks(model, lambda x: x + einops.reduce(x, "b l c -> b 1 c", "max"))


@patch
def replaces_a_method_of_a_library(model, _):
    kind = torch.nn.Flatten
    stock = kind.forward

    def halved(self, x):
        return stock(self, x) / 2

    for_the_run(model, lambda: setattr(kind, "forward", halved), lambda: setattr(kind, "forward", stock))
    inside_blocks(model, kind(2))


def is_second_rank():
    return torch.distributed.is_initialized() and torch.distributed.get_rank() == 1


def override_that_fails_on_one_rank(model, is_self_attention):
    """As one does that meets bad values in only some heads or tokens. The probes give it only 1 and -1."""

    def check_values(attention, q, k, *rest, **options):
        if is_second_rank() and (k.shape[1] == q.shape[1]) == is_self_attention and not q.abs().eq(1).all():
            raise FloatingPointError
        return attention(q, k, *rest, **options) / 2

    override_attention(model, check_values)


@patch
def self_attention_fails_on_one_rank(model, _):
    override_that_fails_on_one_rank(model, is_self_attention=True)


@patch
def cross_attention_fails_on_one_rank(model, _):
    override_that_fails_on_one_rank(model, is_self_attention=False)


@patch
def ends_one_ranks_process(model, _):
    inside_blocks(model, lambda x: os._exit(3) if is_second_rank() else x / 2)


@patch
def raises_on_one_rank(model, _):
    inside_blocks(model, lambda x: x / int("none" if is_second_rank() else "2"))


def keep_a_view(model, make, view):
    """It writes to a tensor, and reads that through a view which the first forward has made."""
    state = {}

    def decay(x):
        if "view" not in state:
            state.update(base=(base := make(x)), view=view(base))
        state["base"].mul_(0.9)
        return x * state["view"].mean().abs().clamp(0.1, 1)

    inside_blocks(model, decay)


@patch
def view_of_its_state(model, _):
    keep_a_view(model, lambda x: x.new_ones(8, 8), lambda base: base[:, 1:])


@patch
def view_of_its_nodes_tensor(model, _):
    base = torch.ones(2**17)
    keep_a_view(model, lambda _: base, lambda base: base[1:])


@patch
def view_of_its_tokens(model, _):
    keep_a_view(model, torch.ones_like, lambda base: base[..., 1:])


@patch
def alias_of_its_state(model, _):
    keep_a_view(model, lambda x: x.new_ones(8, 8), torch.detach)


@patch
def chunks_as_its_state(model, _):
    chunks = []

    def decay(x):
        chunks[:] = chunks or x.new_ones(8, 8).chunk(2, dim=1)
        return x * chunks[0].mul_(0.9).mean() * chunks[1].mean()

    inside_blocks(model, decay)
