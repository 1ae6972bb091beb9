"""Time the contenders on a pool of ranks.

They take turns, so that a change in the cards' speed falls on all. One that fails ends the workers,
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
from wan_sp.sp_backend.pool.pool import Pool, Resident
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.tools.benchmark.case import Case, random_model
from wan_sp.tools.benchmark.variants import Contender, Event, Work

TURNS = 5

_TOLERANCES = {"cpu": 1e-4, "cuda": 0.04}
"""Of the relative error. GPUs work in bfloat16, and for the VAE in TF32."""
_APPROXIMATE_TOLERANCE = 0.1
"""On four narrow blocks, bfloat16 costs 0.01, the fp8 exchange 0.03, and losing half of the keys 0.2."""


@dataclass
class Outcome:
    event: str
    contender: Contender
    failure: str | None
    seconds: list[float] = field(default_factory=list)
    """Of each turn, on the slowest rank."""
    stock_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    """On the fullest GPU."""
    error: float | None = None
    """The norm of its difference from stock's result, over the norm of that."""
    is_wrong: bool = False


class _Lap(NamedTuple):
    seconds: float = 0.0
    peak_bytes: int = 0
    output: Tensor | None = None


def race(pool: Pool, case: Case, events: Iterable[Event]) -> list[Outcome]:
    with closing(Resident(pool, _Bench, case, pool.speeds("auto"))) as bench:
        return [outcome for event in events for outcome in _run_event(bench, event)]


def _run_event(bench: Resident, event: Event) -> list[Outcome]:
    outcomes = [Outcome(event.name, each, each.obstacle) for each in event.contenders]
    stock, expected = outcomes[0], None
    for turn, (index, outcome) in itertools.product(range(TURNS), enumerate(outcomes)):
        if outcome.failure:
            continue
        try:
            laps = bench.submit(_lap, event, index, turn == 0).result()
        except WorkerError as error:
            outcome.failure = _cause(error)
            continue
        outcome.seconds.append(max(lap.seconds for lap in laps))
        outcome.peak_bytes = max(outcome.peak_bytes, *(lap.peak_bytes for lap in laps))
        if outcome is stock and turn == 0:
            expected = laps[0].output
        elif expected is not None and turn == 0:
            _judge(outcome, laps[0].output, expected, bench.pool.devices[0])
    for outcome in outcomes:
        outcome.stock_seconds = stock.seconds
    return outcomes


def _judge(outcome: Outcome, output: Tensor, expected: Tensor, device: torch.device) -> None:
    output, expected = output.float(), expected.float()
    outcome.error = float((output - expected).norm() / expected.norm())
    tolerance = _APPROXIMATE_TOLERANCE if outcome.contender.is_approximate else _TOLERANCES[device.type]
    outcome.is_wrong = not outcome.error <= tolerance  # NaN is wrong too.


def _cause(error: WorkerError) -> str:
    if error.is_caused_by(torch.OutOfMemoryError) or Symptom.HOST_OUT_OF_MEMORY in error.symptoms:
        return f"out of memory on rank {error.rank}"
    line = error.summary.partition("\n")[0].rstrip(".")
    return line[0].lower() + line[1:]


# In the workers.


class _Bench:
    """Holds one model's weights at a time, which its contenders share."""

    def __init__(self, worker: Worker, case: Case, speeds: Speeds) -> None:
        self.case, self.speeds = case, speeds
        self.works: dict[tuple[str, int], Work] = {}
        self._model: ModelMixin | None = None

    def model(self, worker: Worker, kind: type[ModelMixin]) -> ModelMixin:
        """A copy of the layers. Every rank must call this."""
        if not isinstance(self._model, kind):
            self._model, self.works = None, {}
            gc.collect()
            torch.cuda.empty_cache()
            is_vae = kind is AutoencoderKLWan  # It stays in fp32, as in `wan-sp generate`.
            config, dtype = (
                (self.case.vae, torch.float32) if is_vae else (self.case.transformer, self.case.dtype)
            )
            self._model = random_model(kind, config, dtype, worker.mesh.sp)
        shared = itertools.chain(self._model.parameters(), self._model.buffers())
        return copy.deepcopy(self._model, {id(x): x for x in shared})


@torch.no_grad()
def _lap(worker: Worker, bench: _Bench, event: Event, index: int, keeps: bool) -> _Lap:
    """Fresh workers set a contender up at its next turn, and run it once untimed."""
    worker.pace(bench.speeds)
    mesh, key = worker.mesh, (event.name, index)
    is_alone, is_gpu = index == 0, mesh.device.type == "cuda"
    if is_cold := key not in bench.works:
        work = event.contenders[index].set_up(bench.model(worker, event.kind), bench.case, mesh)
        bench.works[key] = work
    if is_alone and not mesh.sp.is_leader:
        return _Lap()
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
    return _Lap(seconds, peak, output if keeps and mesh.sp.is_leader else None)
