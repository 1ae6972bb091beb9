"""Time the variants on a pool of ranks.

They take turns, so that a change in the GPUs' speed falls on all. One that fails ends the workers,
and the pool starts fresh ones for the others: so it can neither hang them nor spoil their links.
"""

import copy
import gc
import itertools
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from diffusers import AutoencoderKLWan, ModelMixin
from torch import Tensor

from wan_sp.sp_backend.errors import Symptom, WorkerError
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.tools.measure.benchmark import TimedFn, Variant, Workload
from wan_sp.tools.measure.case import Case, random_model

REPEATS = 5

_TOLERANCES = {"cpu": 1e-4, "cuda": 0.04}
"""The relative error allowed. GPUs work in bfloat16, and for the VAE in TF32."""
_APPROXIMATE_TOLERANCE = 0.1
"""On four narrow blocks, bfloat16 costs 0.01, the fp8 exchange 0.03, and losing half of the keys 0.2."""


@dataclass
class Outcome:
    workload: str
    variant: Variant
    failure: str | None
    seconds: list[float] = field(default_factory=list)
    """The time of each repeat, on the slowest rank."""
    stock_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    """The peak memory of the fullest GPU."""
    error: float | None = None
    """The norm of its difference from stock's result, over the norm of that."""
    is_wrong: bool = False


class _Sample(NamedTuple):
    seconds: float = 0.0
    peak_bytes: int = 0
    output: Tensor | None = None


def run_benchmark(pool: Pool, case: Case, workloads: Iterable[Workload]) -> list[Outcome]:
    with closing(RemoteHandle(pool, _Bench, case, pool.speeds("auto"))) as bench:
        return [outcome for workload in workloads for outcome in _run_workload(bench, workload)]


def _run_workload(bench: RemoteHandle, workload: Workload) -> list[Outcome]:
    outcomes = [Outcome(workload.name, each, each.obstacle) for each in workload.variants]
    stock, expected = outcomes[0], None
    for repeat, (index, outcome) in itertools.product(range(REPEATS), enumerate(outcomes)):
        if outcome.failure:
            continue
        try:
            samples = bench.submit(_run_sample, workload, index, repeat == 0).result()
        except WorkerError as error:
            outcome.failure = _cause(error)
            continue
        outcome.seconds.append(max(sample.seconds for sample in samples))
        outcome.peak_bytes = max(outcome.peak_bytes, *(sample.peak_bytes for sample in samples))
        if outcome is stock and repeat == 0:
            expected = samples[0].output
        elif expected is not None and repeat == 0:
            _judge(outcome, samples[0].output, expected, bench.pool.devices[0])
    for outcome in outcomes:
        outcome.stock_seconds = stock.seconds
    return outcomes


def _judge(outcome: Outcome, output: Tensor, expected: Tensor, device: torch.device) -> None:
    output, expected = output.float(), expected.float()
    outcome.error = float((output - expected).norm() / expected.norm())
    tolerance = _APPROXIMATE_TOLERANCE if outcome.variant.is_approximate else _TOLERANCES[device.type]
    outcome.is_wrong = not outcome.error <= tolerance  # NaN is wrong too.


def _cause(error: WorkerError) -> str:
    if error.is_caused_by(torch.OutOfMemoryError) or Symptom.HOST_OUT_OF_MEMORY in error.symptoms:
        return f"out of memory on rank {error.rank}"
    line = error.summary.partition("\n")[0].rstrip(".")
    return line[0].lower() + line[1:]


# In the workers.


class _Bench:
    """Holds one model's weights at a time, which its variants share."""

    def __init__(self, worker: Worker, case: Case, speeds: Speeds) -> None:
        self.case, self.speeds = case, speeds
        self.works: dict[tuple[str, int], TimedFn] = {}
        self._model: ModelMixin | None = None

    def model(self, worker: Worker, model_cls: type[ModelMixin]) -> ModelMixin:
        """Return a copy of the model's layers that shares its weights. Every rank must call this."""
        if not isinstance(self._model, model_cls):
            self._model, self.works = None, {}
            gc.collect()
            torch.cuda.empty_cache()
            is_vae = model_cls is AutoencoderKLWan  # It stays in fp32, as in `wan-sp generate`.
            config, dtype = (
                (self.case.vae, torch.float32) if is_vae else (self.case.transformer, self.case.dtype)
            )
            self._model = random_model(model_cls, config, dtype, worker.mesh.sp)
        shared = itertools.chain(self._model.parameters(), self._model.buffers())
        return copy.deepcopy(self._model, {id(x): x for x in shared})


@torch.no_grad()
def _run_sample(worker: Worker, bench: _Bench, workload: Workload, index: int, keeps: bool) -> _Sample:
    """Time one run of a variant. In fresh workers it is first set up, and run once untimed."""
    worker.set_speeds(bench.speeds)
    mesh, key = worker.mesh, (workload.name, index)
    is_alone, is_gpu = index == 0, mesh.device.type == "cuda"
    if is_cold := key not in bench.works:
        work = workload.variants[index].set_up(bench.model(worker, workload.model_cls), bench.case, mesh)
        bench.works[key] = work
    if is_alone and not mesh.sp.is_leader:
        return _Sample()
    if is_cold:
        bench.works[key]()

    if is_gpu:
        torch.cuda.synchronize(mesh.device)
        torch.cuda.reset_peak_memory_stats(mesh.device)
    if not is_alone:
        mesh.sp.barrier()
    start = time.perf_counter()
    output = bench.works[key]()
    if is_gpu:
        torch.cuda.synchronize(mesh.device)
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated(mesh.device) if is_gpu else 0
    return _Sample(seconds, peak, output if keeps and mesh.sp.is_leader else None)
