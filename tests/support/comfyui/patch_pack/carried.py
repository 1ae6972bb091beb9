"""Patches that depend on what a fresh worker lacks, which must be carried over to it."""

import dataclasses
import functools
import os
import threading
import weakref
import xml.dom.minidom

import comfy.cli_args
import comfy.ldm.modules.attention as attention
import comfy.model_management
import comfy.samplers
import comfy.weight_adapter.lora
import comfy_kitchen.backends.cuda as kitchen_cuda
import einops
import torch
from comfy.patcher_extension import CallbacksMP

from .registry import around_forward, inside_blocks, network, override_attention, patch, replace_forward


def for_the_run(model, change, undo):
    """Make a change that is no object patch, and that no later test is to see."""
    model.add_callback(CallbacksMP.ON_PRE_RUN, lambda _: change())
    model.add_callback(CallbacksMP.ON_CLEANUP, lambda _: undo())


def on_the_batch(model):
    """As WanVideoNAG: it takes a batch of two for the two guidance passes."""
    inside_blocks(model, lambda x: torch.cat([1.3 * x[:1], x[1:]]) if len(x) == 2 else 0.8 * x)


@patch
def batch_on_a_large_card(model, _):
    on_the_batch(model)


@patch
def batch_on_a_small_card(model, _):
    on_the_batch(model)
    model.add_object_patch("memory_usage_factor", 1e12)


@patch
def inside_an_object(model, _):
    axes = network(model).rope_embedder.axes_dim
    before = list(axes)

    def swap():
        axes[0], axes[1] = axes[0] + 2, axes[1] - 2

    for_the_run(model, swap, lambda: axes.__setitem__(slice(None), before))


@patch
def inside_ltxs_patchifier(model, _):
    stock = network(model).patchifier.get_latent_coords
    model.add_object_patch("diffusion_model.patchifier.get_latent_coords", lambda *args: 3 * stock(*args))


@patch
def h3s_buffer_in_place(model, _):
    frequencies = network(model).rope.inv_freq
    for_the_run(model, lambda: frequencies.mul_(4), lambda: frequencies.div_(4))


@patch
def table_by_id(model, _):
    gains = {id(block.ffn): 0.5 + index for index, block in enumerate(network(model).blocks)}
    replace_forward(model, "ffn", lambda self, x: gains.get(id(self), 1) * type(self).forward(self, x))


@patch
def weak_table(model, _):
    calls = weakref.WeakKeyDictionary({block.ffn: 0 for block in network(model).blocks[1:]})

    def forward(self, x):
        calls[self] = calls.get(self, 2) + 1
        return type(self).forward(self, x) / calls[self]

    replace_forward(model, "ffn", forward)


@patch
def environment_variable(model, _):
    for_the_run(model, lambda: os.environ.update(PACK_GAIN="0.5"), lambda: os.environ.pop("PACK_GAIN"))
    inside_blocks(model, lambda x: x * float(os.environ.get("PACK_GAIN", 1)))


@patch
def flag(model, _):
    args = comfy.cli_args.args
    for_the_run(model, lambda: setattr(args, "pack_gain", 0.5), lambda: setattr(args, "pack_gain", 1))
    inside_blocks(model, lambda x: x * getattr(comfy.cli_args.args, "pack_gain", 1))


@patch
def attribute_of_a_module(model, _):
    """The forward counts in it, too."""
    management = comfy.model_management
    for_the_run(
        model, lambda: setattr(management, "PACK_CALLS", 1), lambda: delattr(management, "PACK_CALLS")
    )

    def divide(x):
        comfy.model_management.PACK_CALLS = getattr(comfy.model_management, "PACK_CALLS", 0) + 1
        return x / comfy.model_management.PACK_CALLS**0.2

    inside_blocks(model, divide)


@patch
def registered_attention(model, _):
    def blunt(q, *rest, **options):
        return attention.attention_basic(q / 4, *rest, **options)

    table = attention.REGISTERED_ATTENTION_FUNCTIONS
    for_the_run(
        model, lambda: attention.register_attention_function("blunt", blunt), lambda: table.pop("blunt")
    )

    def by_name(stock, *args, **options):
        return attention.get_attention_function("blunt", stock)(*args, **options)

    override_attention(model, by_name)


@patch
def reaches_triton(model, _):
    """Its kernels are for GPUs alone."""
    from .in_triton import clamped, tuned

    inside_blocks(model, lambda x: tuned(clamped(x)) if x.is_cuda else x.relu())


@patch
def reaches_an_event(model, _):
    unused = threading.Event(), threading.Semaphore(), threading.Lock().acquire, model.model
    inside_blocks(model, lambda x: x / len(unused))


@patch
def reads_the_base_model(model, _):
    base = model.model
    inside_blocks(model, lambda x: x * base.model_sampling.shift / 16 * isinstance(base, torch.nn.Module))


@functools.lru_cache(maxsize=8)
def _state_for(width):
    return {"calls": 0, "ramp": torch.linspace(0.5, 1, width)}


@patch
def cached_function(model, _):
    def scale(x):
        state = _state_for(x.shape[-1])
        state["calls"] += 1
        return x * state["ramp"] / state["calls"] ** 0.1

    for_the_run(model, _state_for.cache_clear, _state_for.cache_clear)
    inside_blocks(model, scale)


@dataclasses.dataclass(slots=True)
class _Counts:
    calls: int = 0


@patch
def slots(model, _):
    counts = _Counts()

    def divide(x):
        counts.calls += 1
        return x / counts.calls**0.1

    inside_blocks(model, divide)


@patch
def slots_made_in_the_forward(model, _):
    history = [_Counts()]

    def divide(x):
        history.append(_Counts(history[-1].calls + 1))
        return x / history[-1].calls ** 0.1

    inside_blocks(model, divide)


@patch
def weak_reference(model, _):
    gain = torch.tensor(0.5)
    weak = weakref.ref(gain, lambda _: None)
    around_forward(model, lambda forward, _: forward() if gain else None)
    inside_blocks(model, lambda x: x * weak())


@patch
def submodule(model, _):
    inside_blocks(
        model, lambda x: x / len(xml.dom.minidom.parseString("<a>bc</a>").firstChild.firstChild.data)
    )


@patch
def override_that_counts(model, _):
    """The count is right only if each attention is counted once."""
    calls = []

    def count(stock, q, *rest, **options):
        calls.append(1)
        return stock(q * len(calls) ** 0.5, *rest, **options)

    override_attention(model, count)


class _Unpicklable:
    def __reduce__(self):
        raise OSError("No worker needs a scheduler.")


if os.environ.get("PACK_REPLACES_ON_IMPORT"):  # As packs for DoRA, for memory and for samplers do.
    _decompose, _free = comfy.weight_adapter.lora.weight_decompose, comfy.model_management.get_free_memory
    comfy.weight_adapter.lora.weight_decompose = lambda *args: 0.9 * _decompose(*args)
    comfy.model_management.get_free_memory = lambda *args, **kwargs: _free(*args, **kwargs)
    comfy.samplers.SCHEDULER_HANDLERS["pack"] = comfy.samplers.SchedulerHandler(_Unpicklable())


@patch
def guards_the_device_of_kernels(model, _):
    """ComfyUI-MultiGPU does so on import. Each of comfy-kitchen's CUDA kernels calls that function."""
    name, stock = "_wrap_for_dlpack", kitchen_cuda._wrap_for_dlpack

    def guarded(x):
        return stock(x)

    def by_a_kernel(x):
        kitchen_cuda._wrap_for_dlpack(torch.ones(1, device=x.device))
        return x / 2

    for_the_run(
        model, lambda: setattr(kitchen_cuda, name, guarded), lambda: setattr(kitchen_cuda, name, stock)
    )
    inside_blocks(model, by_a_kernel)


@patch
def replaces_what_no_forward_calls(model, _):
    stock = einops.pack
    for_the_run(model, lambda: setattr(einops, "pack", lambda: None), lambda: setattr(einops, "pack", stock))
    inside_blocks(model, lambda x: x / 2)
