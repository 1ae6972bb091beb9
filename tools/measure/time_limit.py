"""Run each check within its time. One that fails or hangs costs its workers, and the next gets fresh ones."""

import gc
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from wan_sp.sp_backend.errors import WorkerError
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.worker import nothing

T = TypeVar("T")

SECONDS = 420.0
"""The time limit for all the checks."""
LAST_SECOND = 450.0
"""When the command ends, whatever it is doing. That leaves half a minute of the eight for its imports."""
CHECK_SECONDS = 180.0
MIN_SECONDS = 10.0
"""With less left, no check is begun."""


@dataclass
class Attempt(Generic[T]):
    value: T | None = None
    failure: str | None = None
    skipped: str | None = None
    """Why it was not run."""
    warnings: tuple[str, ...] = ()
    details: str = ""
    """A worker's traceback."""


class TimeLimit:
    """Runs one check after another on a pool, and reports what became of each."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._end = time.monotonic() + SECONDS
        self._anchor: RemoteHandle | None = None  # The workers last as long as it does.

    def run(self, work: Callable[[], T]) -> Attempt[T]:
        if (seconds := min(CHECK_SECONDS, self._end - time.monotonic())) < MIN_SECONDS:
            return Attempt(skipped="the time was up")
        attempt, is_late, is_done = Attempt[T](), threading.Event(), threading.Event()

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
                attempt.value = work()
        except Exception as error:  # noqa: BLE001 - whatever it is, it goes into the report
            cause = error.summary if isinstance(error, WorkerError) else f"{type(error).__name__}: {error}"
            attempt.failure = (
                f"it was stopped after {seconds:.0f} s" if is_late.is_set() else cause.splitlines()[0]
            )
            attempt.details = error.traceback if isinstance(error, WorkerError) else ""
            self._pool.close()
        finally:
            is_done.set()
            watcher.join()
        attempt.warnings = tuple(dict.fromkeys(str(each.message) for each in caught))
        gc.collect()
        return attempt

    def close(self) -> None:
        if self._anchor:
            self._anchor.close()
