"""Run each check within its time. One that fails or hangs costs its workers, and the next gets fresh ones."""

import gc
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from wan_sp.models.layers.formats import MXFP8, NVFP4, Format, Int8, matmul_obstacle
from wan_sp.ops import kitchen
from wan_sp.sp_backend.errors import WorkerError
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.worker import Worker, nothing

T = TypeVar("T")

SECONDS = 420.0
"""The time limit for all the checks."""
LAST_SECOND = 450.0
"""When the command ends, whatever it is doing. That leaves half a minute of the eight for its imports."""
CHECK_SECONDS = 180.0
_LEAST_SECONDS = 10.0
"""With less left, no check is begun."""


@dataclass
class CheckOutcome(Generic[T]):
    value: T | None = None
    failure: str | None = None
    skipped: str | None = None
    """Why it was not run."""
    warnings: tuple[str, ...] = ()
    details: str = ""
    """A worker's traceback."""


class CheckRunner:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._end = time.monotonic() + SECONDS
        self._anchor: RemoteHandle | None = None  # The workers last as long as it does.

    def run(self, work: Callable[[], T]) -> CheckOutcome[T]:
        if (seconds := min(CHECK_SECONDS, self._end - time.monotonic())) < _LEAST_SECONDS:
            return CheckOutcome(skipped="the time was up")
        outcome, is_late, is_done = CheckOutcome[T](), threading.Event(), threading.Event()

        def watch() -> None:
            """End the workers once the time is up, and keep doing so, as the check may start fresh ones."""
            while not is_done.wait(1.0 if is_late.is_set() else seconds):
                is_late.set()
                self._pool.close()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", UserWarning)
                if not (self._anchor and self._anchor.is_open):
                    self._anchor = RemoteHandle(self._pool, nothing)
                outcome.value = work()
        except Exception as error:  # noqa: BLE001 - whatever it is, it goes into the report
            cause = error.summary if isinstance(error, WorkerError) else f"{type(error).__name__}: {error}"
            outcome.failure = (
                f"it was stopped after {seconds:.0f} s" if is_late.is_set() else cause.splitlines()[0]
            )
            outcome.details = error.traceback if isinstance(error, WorkerError) else ""
            self._pool.close()
        finally:
            is_done.set()
            watcher.join()
        outcome.warnings = tuple(dict.fromkeys(str(each.message) for each in caught))
        gc.collect()
        return outcome

    def close(self) -> None:
        if self._anchor:
            self._anchor.close()


def survey_kernels(worker: Worker) -> dict[str, str | None]:
    """Return each optional kernel, with why it cannot be used on this rank, or None."""
    return dict(_kernels(worker.mesh.device))


def _kernels(device: torch.device) -> Iterator[tuple[str, str | None]]:
    for name in (*kitchen.KERNELS, *kitchen.DEQUANTIZERS):
        yield name, kitchen.obstacle_to(name, device, torch.float16)
    for kind in (Format, Int8, MXFP8, NVFP4):
        yield f"{kind.name} matmul", matmul_obstacle(kind, device, torch.float16)
