"""Random delays and poisoned buffers, which turn a race between streams into a wrong result.

Without them the order in which a GPU's streams happen to run is nearly always the right one, and a buffer
that is read too early often still holds the right values, from the run before.
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.sp_backend.torch_internals import TorchDispatchMode, cuda_sleep
from wan_sp.tools.measure.runner import Sample, Work

_CHANCE = 0.1
_MAX_SECONDS = {"cuda": 0.01, "cpu": 0.0005}
_CYCLES_A_SECOND = 1.5e9
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}


class Delays(TorchDispatchMode):
    """Delays some operators, each on the stream that it runs on, and fills new buffers with NaN."""

    def __init__(self, device: torch.device, seed: int) -> None:
        super().__init__()
        self._device, self._random = device, random.Random(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and self._random.random() < _CHANCE:
            seconds = self._random.random() * _MAX_SECONDS[self._device.type]
            if self._device.type == "cuda":
                cuda_sleep(int(seconds * _CYCLES_A_SECOND))
            else:
                time.sleep(seconds)
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ALLOCATIONS and result.device == self._device:
            result.untyped_storage().fill_(255)  # NaN, in every floating-point format.
        return result


@contextmanager
def delayed(pool: Pool) -> Iterator[None]:
    """Apply `Delays` to all jobs of the pool. After a failure nothing is undone: the workers are replaced."""
    pool.submit(_start, local=True).result()
    yield
    pool.submit(_stop, local=True).result()


def _start(worker: Worker) -> None:
    vars(worker)["delays"] = Delays(worker.mesh.device, worker.mesh.sp.rank).__enter__()


def _stop(worker: Worker) -> None:
    vars(worker).pop("delays").__exit__(None, None, None)


def warming_up_delayed(work: Work, pool: Pool | None) -> Work:
    """Return work whose warm-up runs under the pool's delays, if there is a pool, and then without them."""

    def run(turn: int) -> Sample:
        if turn:
            return work(turn)
        with delayed(pool) if pool else nullcontext():
            first = work(turn)
        work(turn)
        return first

    return run
