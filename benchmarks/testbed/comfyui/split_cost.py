"""Count one rank's work in a split forward, on the meta device. Only workers may import this."""

import sys
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import torch

from testbed.comfyui.split import Case
from wan_sp.nodes.families import blocks_of, family_of
from wan_sp.nodes.worker.split.probes import Prober
from wan_sp.sp_backend.attention import ulysses
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.tools.planner.counting import InferenceWorkCounter
from wan_sp.tools.planner.simulator import Trace
from wan_sp.tools.planner.stub_group import Notes, StubGroup

META = torch.device("meta")
FULL_SIZE = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40, "text_dim": 4096}


class Cost(NamedTuple):
    trace: Trace
    bytes: Counter[str]
    """What each operator reads and writes. The link's traffic is left out."""

    @property
    def flops(self):
        work = self.trace.work
        return work.total() - work["elementwise"]


def on_meta(kind, latents, **size):
    return Case(kind, {"device": META, "dtype": torch.bfloat16, **size}, latents=latents, text=512)


def work_of(case, rank=0, ranks=1, exchange="auto", rates=None, is_sage=False, **transformer_options):
    """Return the cost of one rank, and its gathers. One rank alone is stock ComfyUI."""
    notes, gathers = Notes(InferenceWorkCounter(is_sage)), {}
    with notes.counter, ExitStack() as hooks:
        for block in blocks_of(case.model):
            late = family_of(case.model).layer_after_exchange(block)
            hooks.enter_context(block.register_forward_pre_hook(lambda *_: notes.note("block")))
            hooks.enter_context(late.register_forward_pre_hook(lambda *_: notes.note("prefetch")))
        if ranks == 1:
            case.stock(**transformer_options)
        else:
            group = StubGroup(META, tuple(range(ranks)), rank, notes=notes)
            group.state.exchange, group.state.rates = exchange, rates
            gathers = case.split(group, **transformer_options)[1].gathers
    return Cost(notes.finish(), notes.counter.moved), gathers


def probes_pass():
    """The probes of a node's attention need values. So they do their work, and are taken to pass."""

    def decide(prober, key, probe):
        probe()
        prober._verdicts.passed[key] = True

    def empty(prober, shape, seed, like):
        return torch.empty(shape, dtype=like.dtype, device=META)

    return mock.patch.multiple(Prober, _decide=decide, _random_signs=empty)


def python_calls_in_a_block(ranks):
    """Count on the first rank, with the 14B's 40 heads and no transport. One rank alone is stock ComfyUI."""

    def calls(layers):
        case, events = Case(size={"dim": 480, "num_heads": 40, "num_layers": layers}), []
        run = case.stock if ranks == 1 else lambda: case.split(group)
        run()
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            run()
        finally:
            sys.setprofile(None)
        return events.count("call")

    group = StubGroup(CPU, tuple(range(ranks)))
    with patch_attr(ulysses, "PIECE_TOKENS", 5):  # So that it runs as at full size.
        return calls(2) - calls(1)
