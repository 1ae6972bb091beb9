"""Predict what users have without wan-sp: one GPU in stock ComfyUI.

Where it is in doubt, ComfyUI gets the benefit. It keeps as many weights on the GPU as fit. The others come
from pinned memory on side streams, so a forward takes the longer of its work and that transfer.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.tools.planner.hardware import FIRST_READ, Gpu, Link
from wan_sp.tools.planner.simulator import play
from wan_sp.tools.planner.tracing import Tracer, TransformerTracer
from wan_sp.tools.planner.workload import VideoWorkload


class Denoising(NamedTuple):
    seconds: float
    streamed: float
    """The share of the weights that every forward brings from host memory."""
    is_cold: bool
    """Whether each expert's first forward brings more than that."""
    first: float
    """The seconds in the first prompt, which reads the files."""


class Baseline:
    """Stock ComfyUI with the same weights, LoRAs and kernels as a video's."""

    def __init__(self, video: VideoWorkload, tracer: TransformerTracer) -> None:
        """`tracer` is that of the video's own forward, and is used again if that is ComfyUI's."""
        self._video = video
        is_the_same = video.forward.in_comfyui
        self.tracer = tracer if is_the_same else TransformerTracer(replace(video.forward, in_comfyui=True))

    def denoising(self, gpu: Gpu) -> Denoising:
        video, weights = self._video, self.tracer.weights("replicate", 1)
        room, forward = stock_room(self.tracer, gpu), partial(stock_forward, self.tracer, gpu)
        warm = min(weights, room)
        cold = min(weights, max(0, room - weights * (video.experts - 1)))  # What the other expert has left.
        forwards = video.steps * (1 + video.is_guided)
        seconds = video.experts * forward(cold) + (forwards - video.experts) * forward(warm)
        seconds *= video.segments
        first = seconds + video.experts * (forward(0, FIRST_READ) - forward(cold))
        return Denoising(seconds, 1 - warm / weights, cold < warm, first)


def stock_room(tracer: Tracer, gpu: Gpu) -> int:
    """Return the bytes that a forward's activations leave for weights."""
    return max(0, gpu.memory - HEADROOM_BYTES - tracer.trace().peak)


def stock_forward(tracer: Tracer, gpu: Gpu, resident: int, read_rate: float = math.inf) -> float:
    """Return a forward's seconds, with so many bytes of weights on the GPU. The host reads the others."""
    rates = gpu.rates._replace(attention=gpu.rates.attention * gpu.stock_attention)
    weights = tracer.footprint.sizes(1)["replicate"]
    absent = max(0, weights - resident)
    work = play([tracer.trace()], [rates], Link(1.0)).seconds
    merging = rates.seconds(tracer.merging) * absent / weights
    return max(work + merging, absent / min(rates.from_host, read_rate))
