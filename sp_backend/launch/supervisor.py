"""Supervise ranks that torchrun started. Their heartbeats pass through its store, so across hosts too."""

import atexit
import contextlib
import itertools
import json
import os
import signal
import threading
import traceback
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import psutil
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from wan_sp.sp_backend.errors import WorkerError
from wan_sp.sp_backend.health.heartbeat import Heartbeat, StackSampler, waits_for_peers
from wan_sp.sp_backend.health.watchdog import TICK_SECONDS, Watchdog, cause_of_death, read_timeout
from wan_sp.sp_backend.launch.stopping import relay_stop_requests

_STORE_SECONDS = 5
_EXITING = Heartbeat(moved=True, waits=False, where="exiting")
"""A rank's last heartbeat. It counts as progress, since Python may take long to exit after it."""


class ExitReason(NamedTuple):
    """Why a run ended on one host."""

    cause: str = ""
    status: int = 0
    is_secondary: bool = False
    """Whether it is what a fault elsewhere would bring about, such as a lost connection."""


def note_error(scratch: Path, error: Exception) -> None:
    """Record the exception with which this rank is ending, for `first_cause`."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_secondary = isinstance(error, RuntimeError) and any(map(waits_for_peers, frames))
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    with contextlib.suppress(OSError):
        (scratch / f"error-{os.getpid()}").write_text(json.dumps([cause, is_secondary]))


def first_cause(
    scratch: Path, failures: Mapping[int, ProcessFailure], ended: Collection[int] = ()
) -> ExitReason:
    """Return the failure that caused the others. The rank that exits first need not have failed first.

    `ended` has the process ids of ranks that torchrun ended, where no signal shows that.
    """
    reasons = []
    for rank, failure in sorted(failures.items(), key=lambda item: item[1].timestamp):
        try:
            error, is_secondary = json.loads((scratch / f"error-{failure.pid}").read_text())
            how = f"raised {error}"
        except (OSError, ValueError):
            how = f"{cause_of_death(failure.exitcode)}."
            is_secondary = failure.exitcode in (-signal.SIGTERM, 128 + signal.SIGTERM) or failure.pid in ended
        status = failure.exitcode if failure.exitcode in range(1, 256) else 1
        reasons.append(ExitReason(f"rank {rank} {how}", status, is_secondary))
    return min(reasons, key=lambda reason: reason.is_secondary)


def kill_ranks() -> None:
    """Kill the ranks that this process started."""
    for child in _ranks_started_here():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


def send_heartbeats(device: str) -> None:
    """Send this rank's heartbeats from a background thread, for as long as it lives."""

    environment = dict(os.environ)

    def send(is_over: threading.Event) -> None:
        sampler = StackSampler(device)
        with contextlib.suppress(dist.DistError):  # The run is ending.
            store = _connect(environment)
            for count in itertools.count():
                store.set(environment["RANK"], json.dumps([count, sampler.take()]))
                if is_over.wait(TICK_SECONDS):
                    store.set(environment["RANK"], json.dumps([count + 1, _EXITING]))
                    return

    atexit.register(_in_background(send))


class Supervisor:
    """Within a `with` block, kills the ranks that are children of this process if they are stuck.

    A script may sleep for reasons of its own, so here a deadlock is every rank waiting for another.
    Ranks that save their work on Ctrl-C are given the time for it.
    """

    def __init__(self) -> None:
        self.failure: WorkerError | None = None
        self._timeout = read_timeout()
        self._reset()

    def __enter__(self) -> "Supervisor":
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(relay_stop_requests(kill_ranks))
        self._undo.callback(_in_background(self._watch))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._undo.close()

    def _reset(self) -> None:
        self._watchdog = Watchdog()
        self._store: dist.Store | None = None
        self._counts: dict[int, int] = {}

    def _watch(self, is_over: threading.Event) -> None:
        while not is_over.wait(TICK_SECONDS):
            children = _ranks_started_here()
            pids = {int(environment["RANK"]): child.pid for child, environment in children.items()}
            fresh = self._read_heartbeats(next(iter(children.values()))) if children else []
            is_any_waiting = bool(children) and any(x.waits for x in self._watchdog.heartbeats.values())
            if not is_any_waiting or any(heartbeat.moved or not heartbeat.waits for heartbeat in fresh):
                self._watchdog.note_progress()
            try:
                self._watchdog.tick(pids, self._timeout)
            except WorkerError as failure:
                self.failure = failure
                kill_ranks()
                self._reset()  # torchrun may have been told to start them again.

    def _read_heartbeats(self, environment: Mapping[str, str]) -> list[Heartbeat]:
        """Return the new heartbeats of the ranks of all hosts."""
        fresh = []
        try:
            self._store = store = self._store or _connect(environment)
            for rank in range(int(environment["WORLD_SIZE"])):
                if store.check([str(rank)]):
                    count, fields = json.loads(store.get(str(rank)))
                    if count != self._counts.get(rank):
                        self._counts[rank], self._watchdog.heartbeats[rank] = count, Heartbeat(*fields)
                        fresh.append(self._watchdog.heartbeats[rank])
        except dist.DistError:  # Its host is out of reach, which is silence like any other.
            self._store = None
        return fresh


def _in_background(loop: Callable[[threading.Event], None]) -> Callable[[], None]:
    """Run `loop` in a thread, and return a function that stops it.

    It must be stopped, since a thread that is inside torch when Python exits aborts the process.
    """
    is_over = threading.Event()
    thread = threading.Thread(target=loop, args=(is_over,), daemon=True)
    thread.start()

    def stop() -> None:
        is_over.set()
        thread.join(2 * _STORE_SECONDS)  # A call to a host that is cut off never returns.

    return stop


def _ranks_started_here() -> dict[psutil.Process, dict[str, str]]:
    """Return the ranks that are children of this process, each with its environment."""
    ranks = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "TORCHELASTIC_RUN_ID" in (environment := child.environ()):
                ranks[child] = environment
    return ranks


def _connect(environment: Mapping[str, str]) -> dist.Store:
    address = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
    store = dist.TCPStore(*address, timeout=timedelta(seconds=_STORE_SECONDS))
    return dist.PrefixStore(f"wan_sp/heartbeat/{environment['TORCHELASTIC_RESTART_COUNT']}", store)
