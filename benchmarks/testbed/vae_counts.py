"""Count what a rank of the real VAE does at a real size, on fake tensors: arithmetic, exchanges and bytes."""

from contextlib import nullcontext
from typing import NamedTuple

import torch

from wan_sp.sp_backend.devices import CPU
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


def clip_of(network, latents, height, width):
    channels, rate, scale = network.source
    cell = max(scale, network.target.scale)
    return torch.empty(1, channels, (latents - 1) * rate + 1, height * scale // cell, width * scale // cell)


def of_stock(run, network, height=480, width=832):
    """The counts of `run(clip)` for 81 frames, from those for 9 and 17."""
    counters = []
    for latents in (3, 5):
        x = clip_of(network, latents, height, width)
        with torch.no_grad(), WorkCounter() as counter:
            run(x)
        counters.append(counter)
    short, long = (each.work for each in counters)
    work = {kind: short[kind] + (long[kind] - short[kind]) * (LATENTS - 3) / 2 for kind in long}
    traffic = work.pop("elementwise")
    return Counts(sum(work.values()), traffic, 0, counter.peak)


def of_rank(network, rank=0, ranks=1, has_triton=True, height=480, width=832):
    """The counts of one rank for 81 frames, from those for 9."""
    notes, x = Notes(counter := WorkCounter()), clip_of(network, 3, height, width)
    group = StubGroup(CPU, tuple(range(ranks)), rank, notes=notes)
    with counter.with_triton() if has_triton else nullcontext(), counter:
        for _ in run_clip(network, x, group, SplitOptions("rows"), dtype=x.dtype):
            notes.note("round")
    ends = [index for index, step in enumerate(notes.steps) if step.event == "round"]
    steps = notes.steps + notes.steps[ends[1] + 1 :] * (LATENTS - 3)
    traffic = sum(step.work["elementwise"] for step in steps)
    exchanges = sum(step.event == "post" for step in steps) / LATENTS
    return Counts(sum(step.work.total() for step in steps) - traffic, traffic, exchanges, counter.peak)
