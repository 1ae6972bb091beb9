"""Collect the ranks' logs for a profile: as one of the ranks, or from outside through a pool."""

import os
import socket
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from operator import add
from typing import NamedTuple, Protocol

from wan_sp.sp_backend.consistency import check_same
from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.sp_backend.recording.log import Log
from wan_sp.sp_backend.recording.recorder import Recorder


class CollectedLogs(NamedTuple):
    logs: dict[int, Log]
    """By global rank."""
    gap: str | None = None
    """What is missing from them, as a sentence."""


class Collector(Protocol):
    def take(self, is_failing: bool = False) -> CollectedLogs:
        """Return what the ranks have recorded since the last call."""

    def clear(self) -> None:
        """Drop what has been recorded. This is not a collective."""

    def close(self) -> None: ...


class MeshCollector:
    """Collects in a process that is a rank. It records until it is closed or dropped."""

    def __init__(self, mesh: Mesh) -> None:
        mesh.check_open()
        if any(group.state.recorder for group in mesh.groups):
            raise InputError("These ranks are being profiled already; stop that profile first.")
        self._mesh = mesh
        self.recorder = Recorder(mesh.device)
        self.on_close = ExitStack()
        self.on_close.callback(mesh.record_with, None)
        self._finalizer = weakref.finalize(self, self.on_close.close)
        mesh.record_with(self.recorder)

    def take(self, is_failing: bool = False) -> CollectedLogs:
        log, group = self.recorder.take(), self._mesh.sp
        if group.size > 1 and (is_failing or self._mesh.closed or group.state.failure):
            gap = "The mesh had closed or a rank had failed, so the other ranks' latest figures are missing."
            return CollectedLogs({group.ranks[group.rank]: log}, gap)
        self._mesh.record_with(None)  # Reading is no part of the profile.
        try:
            check_same("reading the profile", {}, group)
            own = log.as_data(), socket.gethostname(), time.time() - time.perf_counter()
            answers = [(Log.from_data(x), host, epoch) for x, host, epoch in group.all_gather_object(own)]
        finally:
            self._mesh.record_with(self.recorder)
        _, here, our_epoch = answers[group.rank]
        for theirs, host, epoch in answers:
            if host != here:  # Hosts share only the time of day.
                theirs.retime(partial(add, epoch - our_epoch))
        return CollectedLogs({rank: answer[0] for rank, answer in zip(group.ranks, answers, strict=True)})

    def clear(self) -> None:
        self.recorder.take()

    def close(self) -> None:
        self._finalizer()


class PoolCollector:
    """Collects from a pool. Each worker's collector is a remote object, so restarted workers get one too."""

    def __init__(self, pool: Pool, labels: Mapping[Callable[..., object], str]) -> None:
        """`labels` name the spans of some jobs. The others go by their own names."""
        self._pool = pool
        self._handle = RemoteHandle(
            pool, _collect_in_worker, {job.__name__: name for job, name in labels.items()}, eager=True
        )
        try:
            self._handle.built.result()
        except BaseException:
            self.close()
            raise
        self._pids = [pid for pid, _ in self._ask()]

    def take(self, is_failing: bool = False) -> CollectedLogs:
        answers = self._ask()
        before, self._pids = self._pids, [pid for pid, _ in answers]
        is_whole = answers and before in ([], self._pids)
        gap = "Workers have ended, and what they had recorded since the last reading went with them."
        return CollectedLogs({rank: log for rank, (_, log) in enumerate(answers)}, None if is_whole else gap)

    def clear(self) -> None:
        self.take()

    def close(self) -> None:
        self._handle.close()

    def _ask(self) -> list[tuple[int, Log]]:
        """Fetch each worker's pid and log. Jobs run in order, so this waits for the calls in flight."""
        if self._pool.pids:  # A reading is no reason to start workers, and load the models again.
            with suppress(WanSPError):
                return self._handle.submit(_take, local=True).result()
        return []


def _collect_in_worker(worker: Worker, labels: Mapping[str, str]) -> MeshCollector:
    assert worker.pool_mesh is not None
    collector = MeshCollector(worker.pool_mesh)
    recorder = collector.recorder
    worker.timer = lambda job: recorder.working(labels.get(job, job))
    collector.on_close.callback(setattr, worker, "timer", None)
    return collector


def _take(worker: Worker, collector: MeshCollector) -> tuple[int, Log]:
    return os.getpid(), collector.recorder.take()
