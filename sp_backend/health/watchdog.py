"""Decide whether ranks are stopped or deadlocked. It goes by progress, never by how long the work takes."""

import math
import os
import signal
from collections.abc import Iterable, Mapping
from datetime import timedelta

import psutil

from wan_sp.sp_backend.errors import InputError, WorkerError
from wan_sp.sp_backend.health.heartbeat import Heartbeat

TIMEOUT_VARIABLE = "WAN_SP_TIMEOUT"
TICK_SECONDS = 1.0

_DEFAULT_SECONDS = 300.0
_MAX_SECONDS = 10**7
_STOPPED_SECONDS = 10.0
"""How long a rank may be stopped, which is long enough for a sampling profiler such as py-spy."""
_LIKELY_CAUSES = {
    "SIGKILL": "most likely by the system for lack of memory; free some, or use fewer ranks",
    "SIGBUS": "most likely as a model file was cut short, or /dev/shm or a disk is full; check those",
    "SIGSEGV": "a crash in native code, such as an attention kernel or the driver; try the native kernel",
    "SIGABRT": "most likely by CUDA or NCCL after a fault; see what it printed to standard error",
    "SIGTERM": "which another program or a user sent; try again",
}
_WINDOWS_CRASHES = {
    0xC0000005: ("an access violation", _LIKELY_CAUSES["SIGSEGV"]),
    0xC0000006: ("an in-page error", "most likely as a model file's disk failed or was removed; check it"),
    0xC0000017: ("a lack of memory", "so free some, enlarge the page file, or use fewer ranks"),
    0xC000012D: ("the commit limit", "so free some memory, enlarge the page file, or use fewer ranks"),
    0xC000013A: ("Ctrl-C or Ctrl-Break", "or its console was closed; try again"),
    0xC0000409: ("an abort", "most likely by CUDA or gloo after a fault; see what it printed"),
}
"""By the NTSTATUS that becomes the exit status."""


def read_timeout() -> float:
    """Return the seconds for which all ranks may make no progress, from `WAN_SP_TIMEOUT`."""
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    try:
        seconds = float(text or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 2 * TICK_SECONDS <= seconds <= _MAX_SECONDS:
        raise InputError(
            f"{TIMEOUT_VARIABLE}={text!r} is not valid; give a number of seconds, "
            f"from {2 * TICK_SECONDS:g} to {_MAX_SECONDS}."
        )
    return seconds


def process_group_timeout() -> timedelta:
    """Return how long a supervised rank waits in a collective for one that is busy, perhaps for ever."""
    return timedelta(seconds=max(3600, 2 * read_timeout()))


def cause_of_death(status: int | None) -> str:
    """Describe an exit status, to follow the name of a rank. It is None if the process has yet to exit."""
    if status is None:
        return "stopped answering, most likely as it is being killed for lack of memory; free some"
    if status >= 0xC0000000:
        what, advice = _WINDOWS_CRASHES.get(status, ("a crash", "so see what it printed to standard error"))
        return f"was ended by {what} (0x{status:X}), {advice}"
    if status >= 0:
        return f"ended with status {status}; see what it printed to standard error"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"was killed by {name}, {_LIKELY_CAUSES.get(name, 'for no known reason; try again')}"


class Watchdog:
    """Raises when ranks are stopped or make no progress.

    It counts its own ticks, so time for which the machine sleeps or the job is paused does not count.
    """

    def __init__(self) -> None:
        self.heartbeats: dict[int, Heartbeat] = {}
        """The latest heartbeat of each rank."""
        self._still = 0.0
        self._stopped: dict[int, float] = {}

    def note_progress(self) -> None:
        self._still = 0.0

    def tick(self, pids: Mapping[int, int], timeout: float) -> None:
        """Raises if one of these ranks is stopped, or if no progress has been noted for too long."""
        stopped = (rank for rank, pid in pids.items() if _is_stopped(pid))
        self._stopped = {rank: self._stopped.get(rank, 0.0) + TICK_SECONDS for rank in stopped}
        for rank, seconds in self._stopped.items():
            if seconds >= _STOPPED_SECONDS:
                raise WorkerError(
                    f"The worker of rank {rank} is stopped, by a signal or a debugger, so all were ended; "
                    "try again.",
                    rank,
                    self.stack_report(pids),
                )
        if self._still >= timeout and not self._stopped:
            raise WorkerError(
                f"No rank has made progress for {timeout:g} s, so all were ended; run `wan-sp doctor`, "
                f"or if that was no deadlock set {TIMEOUT_VARIABLE} to more seconds.",
                next((rank for rank, heartbeat in self.heartbeats.items() if not heartbeat.waits), None),
                self.stack_report(pids),
            )
        self._still += TICK_SECONDS

    def stack_report(self, ranks: Iterable[int]) -> str:
        return "\n".join(
            f"Rank {rank} was last seen {self.heartbeats[rank].where}."
            if rank in self.heartbeats
            else f"Rank {rank} had not been seen at work."
            for rank in sorted({*ranks, *self.heartbeats})
        )


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.NoSuchProcess:
        return False
