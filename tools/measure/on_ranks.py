"""Set a variant up in a pool's workers, and time it there. Fresh workers set it up again."""

import copy
import gc
import itertools
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import ModelMixin
from torch import Tensor

from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.pool import RemoteHandle
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.tools.measure.case import random_model
from wan_sp.tools.measure.runner import Sample, Work, timed

TimedFn = Callable[[], Tensor]


class Bench:
    """What a worker keeps between turns: the variants that are set up, and one model's weights."""

    def __init__(self, worker: Worker, speeds: Speeds | None = None) -> None:
        self.speeds = speeds
        self.functions: dict[str, TimedFn] = {}
        self._model: ModelMixin | None = None

    def model(
        self, model_cls: type[ModelMixin], config: Mapping[str, Any], dtype: torch.dtype, mesh: Mesh
    ) -> ModelMixin:
        """Return a copy of the model's layers that shares its weights. Every rank must call this."""
        if not isinstance(self._model, model_cls):
            self._model, self.functions = None, {}
            gc.collect()
            torch.cuda.empty_cache()
            self._model = random_model(model_cls, config, dtype, mesh.sp)
        shared = itertools.chain(self._model.parameters(), self._model.buffers())
        return copy.deepcopy(self._model, {id(x): x for x in shared})


@dataclass(frozen=True)
class OnRanks:
    """The set-up of a variant that runs in the workers."""

    bench: RemoteHandle
    """A handle to a `Bench`."""
    build: Callable[[Bench, Mesh], TimedFn]
    """Every rank calls it, so workers must be able to import it."""
    is_alone: bool = False
    """Whether only the first rank runs what is built."""

    def __call__(self) -> AbstractContextManager[Work]:
        key = uuid.uuid4().hex

        def work(turn: int) -> Sample:
            samples = self.bench.submit(_run, key, self.build, self.is_alone, turn).result()
            seconds, peak = max(x.seconds for x in samples), max(x.peak_bytes for x in samples)
            return Sample(samples[0].output, seconds, peak)

        self.bench.submit(_build, key, self.build).result()
        return nullcontext(work)


def _build(worker: Worker, bench: Bench, key: str, build: Callable[[Bench, Mesh], TimedFn]) -> None:
    if bench.speeds:
        worker.set_speeds(bench.speeds)
    if key not in bench.functions:
        function = build(bench, worker.mesh)  # It may replace `bench.functions`.
        bench.functions[key] = function


@torch.no_grad()
def _run(
    worker: Worker, bench: Bench, key: str, build: Callable[[Bench, Mesh], TimedFn], is_alone: bool, turn: int
) -> Sample:
    """Time one run. Results are large, so only those of the warm-up and the next turn are sent back."""
    is_cold = key not in bench.functions
    _build(worker, bench, key, build)
    mesh, is_gpu = worker.mesh, worker.mesh.device.type == "cuda"
    if is_alone and not mesh.sp.is_leader:
        return Sample()
    if is_cold and turn:
        bench.functions[key]()
    if is_gpu:
        torch.cuda.reset_peak_memory_stats(mesh.device)
    sample = timed(bench.functions[key], mesh.device, None if is_alone else mesh.sp)(turn)
    peak = torch.cuda.max_memory_allocated(mesh.device) if is_gpu else 0
    return Sample(sample.output if mesh.sp.is_leader and turn < 2 else None, sample.seconds, peak)
