"""Jobs that plant a fault in a worker. It strikes once, and first makes the file `mark`."""

import os
import signal
import time
from pathlib import Path

import torch

from testbed.waiting import eventually
from wan_sp.models.source import Source
from wan_sp.vae.steps import Attention


def _raise(error):
    raise error


def _spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(64, 64) @ torch.ones(64, 64)


FAULTS = {
    "kill": lambda worker, mark: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda worker, mark: os.kill(os.getpid(), signal.SIGSTOP),
    "raise": lambda worker, mark: _raise(ValueError("the first cause")),
    "exhaust": lambda worker, mark: _raise(torch.OutOfMemoryError("CUDA out of memory.")),
    "stray": lambda worker, mark: worker.mesh.sp.barrier(),
    "sleep": lambda worker, mark: time.sleep(3600),
    "toil": lambda worker, mark: _spin(8),
    "dawdle": lambda worker, mark: eventually(lambda: not Path(mark).exists()),
}

LAYERS = {
    "attention": ("blocks.1.attn1.norm_q", "model.blocks.1.self_attn.norm_q"),
    "first block": ("blocks.0.ffn", "model.blocks.0.ffn"),
}
"""The names of each place, in diffusers' models and in ComfyUI's."""


def layers_at(worker, place):
    named = (dict(x.named_modules()) for x in worker.objects.values() if isinstance(x, torch.nn.Module))
    return [each[name] for each in named for name in LAYERS[place] if name in each]


def plant(worker, order):
    """At a layer of every model that has it, or in "loading" or the "vae"."""
    fault, rank, place, mark = order
    if worker.mesh.sp.rank != rank:
        return

    def strike(*_):
        for handle in handles:
            handle.remove()
        Path(mark).touch()
        FAULTS[fault](worker, mark)

    handles = []
    if place == "loading":
        Source.read = strike
    elif place == "vae":
        attend = Attention.run

        def strike_and_attend(*args):
            Attention.run = attend
            strike()
            attend(*args)

        Attention.run = strike_and_attend
    else:
        handles += [layer.register_forward_pre_hook(strike) for layer in layers_at(worker, place)]


def count_attentions(worker, _=None):
    """How often the second block has attended since the call before."""
    count, worker.attentions = vars(worker).get("attentions"), 0
    for handle in vars(worker).get("counters", ()):
        handle.remove()

    def note(*_):
        worker.attentions += 1

    worker.counters = [layer.register_forward_pre_hook(note) for layer in layers_at(worker, "attention")]
    return count


def own_pid(worker):
    return os.getpid()


def signal_rank(worker, rank, number):
    if worker.mesh.sp.rank == rank:
        signal.raise_signal(number)


def write_own_pid(worker, shared):
    shared.tensor[worker.mesh.sp.rank] = os.getpid()
