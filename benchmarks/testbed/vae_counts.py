"""Count what a rank of the real VAE does at a real size, on fake tensors: arithmetic, exchanges and bytes."""

from typing import NamedTuple

import torch

from wan_sp.ops import norm_silu
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.tools.planner.counting import WorkCounter
from wan_sp.tools.planner.stub_group import Notes, StubGroup
from wan_sp.vae.runner import run_clip
from wan_sp.vae.schedule import SplitOptions

LATENTS = 21


class Counts(NamedTuple):
    flops: float
    traffic: float
    """The bytes that are read and written outside the convolutions."""
    exchanges: float
    """For each latent frame."""
    peak: int


class GpuCounter(WorkCounter):
    """On a GPU, torch adds a convolution's bias in a pass of its own."""

    def _ran(self, func, args, kwargs, result):
        super()._ran(func, args, kwargs, result)
        if func is torch.ops.aten.convolution.default and args[2] is not None:
            self.add_kernel("bias", result, result)

    def as_fused_kernel(self, x, bias, residual, gamma, out, keep_sum):
        has_sum = bias is not None or residual is not None
        self.add_kernel("add_norm_silu", x, residual, out, x if keep_sum and has_sum else None)


def clip_of(network, latents, height, width):
    channels, rate, scale = network.source
    cell = max(scale, network.target.scale)
    return torch.empty(1, channels, (latents - 1) * rate + 1, height * scale // cell, width * scale // cell)


def of_stock(run, network, height=480, width=832):
    """The counts of `run(clip)` for 81 frames, from those for 9 and 17."""
    counters = []
    for latents in (3, 5):
        x = clip_of(network, latents, height, width)
        with torch.no_grad(), GpuCounter() as counter:
            run(x)
        counters.append(counter)
    short, long = (each.work for each in counters)
    work = {kind: short[kind] + (long[kind] - short[kind]) * (LATENTS - 3) / 2 for kind in long}
    traffic = work.pop("elementwise")
    return Counts(sum(work.values()), traffic, 0, counter.peak)


def of_rank(network, rank=0, ranks=1, has_triton=True, height=480, width=832):
    """The counts of one rank for 81 frames, from those for 9."""
    notes, x = Notes(counter := GpuCounter()), clip_of(network, 3, height, width)
    group = StubGroup(CPU, tuple(range(ranks)), rank, notes=notes)
    kernel = counter.as_fused_kernel if has_triton else None
    with patch_attr(norm_silu, "kernel_for", lambda _: kernel), counter:
        for _ in run_clip(network, x, group, SplitOptions("rows"), dtype=x.dtype):
            notes.note("round")
    ends = [index for index, step in enumerate(notes.steps) if step.event == "round"]
    steps = notes.steps + notes.steps[ends[1] + 1 :] * (LATENTS - 3)
    traffic = sum(step.work["elementwise"] for step in steps)
    exchanges = sum(step.event == "post" for step in steps) / LATENTS
    return Counts(sum(step.work.total() for step in steps) - traffic, traffic, exchanges, counter.peak)
