"""Long-lived workers, one per device, that run jobs for a caller which is not itself a rank.

A job is an importable function. Each rank calls it with its `Worker` and the job's arguments.
Submitting never waits for other work. Workers start at the first call, and after a failure the next
call starts fresh ones and rebuilds the residents in them.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from wan_sp.sp_backend.device_speeds import Wanted, read_speeds
from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.health.watchdog import read_deadline
from wan_sp.sp_backend.partition import Speeds, split
from wan_sp.sp_backend.pool import worker
from wan_sp.sp_backend.pool.channel import Buffer
from wan_sp.sp_backend.pool.future import Results
from wan_sp.sp_backend.pool.nccl_fallbacks import Remedy
from wan_sp.sp_backend.pool.serialization import pack
from wan_sp.sp_backend.pool.worker import Header
from wan_sp.sp_backend.pool.worker_group import Crew
from wan_sp.sp_backend.tempdir import Scratch
from wan_sp.sp_backend.transport import read_transport

Job = Callable[..., Any]


class _Entry(NamedTuple):
    """A job in the journal of a resident. The first builds it, and the others change it."""

    job: Sequence[Buffer]
    results: Results


def _what_held(journal: Sequence[_Entry]) -> list[_Entry]:
    """Without the jobs that failed, whether or not anyone was still waiting for them."""
    held = [entry for entry in journal if not (entry.results.done() and entry.results.exception())]
    return held if held and held[0] is journal[0] else []


class Pool:
    _shared: ClassVar[MutableMapping[tuple[torch.device, ...], "Pool"]] = weakref.WeakValueDictionary()
    _shared_lock = threading.Lock()

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = tuple(devices)
        self.linger = 0.0  # Seconds for which the workers wait for another resident, once the last is gone.
        self.remedies: list[Remedy] = []  # Those without which the workers could not reach each other.
        self._lock = threading.RLock()
        self._latest_gone: int | None = None
        self._keys = itertools.count()
        self._thread = threading.local()
        self._journals: dict[int, list[_Entry]] = {}
        self._speeds: dict[str, Speeds] = {}
        self._premises = _Premises()
        weakref.finalize(self, _in_process, os.getpid(), self._premises.close)

    @classmethod
    def shared(cls, devices: Sequence[torch.device]) -> "Pool":
        """The one pool that serves all models on these devices."""
        with cls._shared_lock:
            return cls._shared.setdefault(tuple(devices), cls(devices))

    @property
    def pids(self) -> list[int]:
        """The process of each rank, or nothing while no workers run."""
        crew = self._premises.crew
        return crew.pids if crew and not crew.failure else []

    @property
    def scratch(self) -> Path:
        """A private folder that goes with the pool, even if this process is killed."""
        with self._lock:
            premises = self._premises
            if premises.scratch is None or not premises.scratch.path.exists():  # Systems clear old ones.
                premises.scratch = Scratch.temporary()
            return premises.scratch.path

    def submit(self, job: Job, *args: Any, half: int | None = None, local: bool = False) -> Results:
        """Run `job(worker, *args)` on every rank, or on half 0 or 1 of them.

        A `local` job promises to use no collective. If it raises on every rank, the workers live on.
        """
        ranks = range(len(self.devices))
        if half is not None:
            if len(ranks) % 2:
                raise InputError(f"{len(ranks)} ranks cannot be halved; use an even number.")
            ranks = split(ranks, 2)[half]
        jobs = dict.fromkeys(ranks, pack((job, args)))
        if generation := getattr(self._thread, "generation", None):
            return generation.crew.submit(Header(half, generation.key, local), jobs)
        return self._running().submit(Header(half, None, local), jobs)

    def speeds(self, wanted: Wanted) -> Speeds:
        """Each rank's, for `Worker.pace`. They are measured only once, so that shares stay as they are."""
        known = read_speeds(wanted, len(self.devices))
        if not isinstance(known, str):
            return known
        if known not in self._speeds:
            self._speeds[known] = self.submit(worker.speeds, known).result()[0]
        return self._speeds[known]

    def generation(self) -> "Generation":
        return Generation(self)

    @contextlib.contextmanager
    def moving_in(self) -> Iterator[None]:
        """For making several residents. A death fails them all, and no other's leaving ends the pool."""
        with contextlib.closing(Resident(self, worker.nothing)), self.generation():
            yield

    def close(self) -> None:
        """End the workers, and forget what lived in them."""
        with self._lock:
            self._journals.clear()
            self._premises.close()

    def _running(self) -> Crew:
        """Workers that are alive now, so that a death before a call is no failure of that call."""
        deadline = read_deadline()
        if crew := self._premises.crew:
            crew.deadline = deadline
            crew.call_roll()
        with self._lock:
            crew = self._premises.crew
            if crew is None or crew.failure:
                read_transport(self.devices[0])
                if crew:
                    crew.stop()  # By its end, all that it was asked has failed.
                for journal in self._journals.values():
                    journal[:] = _what_held(journal)
                replay = [self._to_all(entry.job) for entry in itertools.chain(*self._journals.values())]
                crew = self._premises.crew = Crew(self.devices, self.scratch, self.remedies, deadline, replay)
            return crew

    def _to_all(self, job: Sequence[Buffer]) -> dict[int, Sequence[Buffer]]:
        return dict.fromkeys(range(len(self.devices)), job)

    def _record(self, key: int, job: Sequence[Buffer]) -> Results:
        """Run a local job now, and again in any later workers."""
        with self._lock:
            generation = getattr(self._thread, "generation", None)
            crew = generation.crew if generation else self._running()
            try:
                entry = _Entry(job, crew.submit(Header(local=True), self._to_all(job)))
                self._journals[key] = _what_held([*self._journals.get(key, ()), entry])
                return entry.results
            except BaseException:  # Ctrl-C just here leaves it unknown what these workers hold.
                crew.stop()
                raise

    def _evict(self, key: int, files: Sequence[Path]) -> None:
        with self._lock:
            if self._journals.pop(key, None) is None:
                return
            self._latest_gone = key
            if not (self._journals or self.linger):
                self.close()
            elif crew := self._premises.crew:
                evicted = crew.submit(Header(local=True), self._to_all(pack((worker.evict, (key,)))))
                evicted.add_done_callback(lambda _: _remove(files))
                if not self._journals:
                    timer = threading.Timer(self.linger, self._close_if_empty_since, (key,))
                    timer.daemon = True
                    timer.start()

    def _close_if_empty_since(self, key: int) -> None:
        with self._lock:
            if not self._journals and self._latest_gone == key:
                self.close()


class _Premises:
    """What a pool must give back, apart from the pool so that its finalizer can hold it."""

    def __init__(self) -> None:
        self.crew: Crew | None = None
        self.scratch: Scratch | None = None

    def close(self) -> None:
        if self.crew:
            self.crew.stop()
        if self.scratch:
            self.scratch.close()
        self.crew = self.scratch = None


class Generation:
    """Calls that belong together. They share `Worker.state`, which lasts until `close`.

    That state dies with a worker, so the generation stays with the workers that it began on: after
    a failure all its calls fail. In a `with` block, this thread's calls to the pool are part of it.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._outer: Generation | None = getattr(pool._thread, "generation", None)
        self.crew: Crew = self._outer.crew if self._outer else pool._running()
        self.key = next(pool._keys)

    def submit_each(self, job: Job, args_by_rank: Sequence[Sequence[Any]]) -> Results:
        """Run `job` on every rank, each with arguments of its own."""
        jobs = {rank: pack((job, args)) for rank, args in enumerate(args_by_rank)}
        return self.crew.submit(Header(generation=self.key), jobs)

    def close(self) -> None:
        """Its calls that are not yet done are abandoned."""
        self.crew.abandon(lambda header: header.generation == self.key)
        self.crew.submit(Header(local=True), self._pool._to_all(pack((worker.end_generation, (self.key,)))))

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """As a `with` block on the generation itself, but it stays open afterwards."""
        thread = self._pool._thread
        before, thread.generation = getattr(thread, "generation", None), self
        try:
            yield
        finally:
            thread.generation = before

    def __enter__(self) -> "Generation":
        self._pool._thread.generation = self
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._pool._thread.generation = self._outer
        self.close()


class Resident:
    """An object that each worker builds with `build(worker, *args)`, and keeps.

    It lasts until it is closed or dropped, and takes its `files` with it. The workers end with
    their last resident, or `Pool.linger` later.
    """

    def __init__(self, pool: Pool, build: Job, *args: Any, files: Sequence[Path] = ()) -> None:
        self.pool = pool
        self.key = next(pool._keys)
        self._files = files
        self.built = pool._record(self.key, pack((worker.create, (self.key, build, args))))
        # The collector may run in any thread, holding any lock, so it leaves the work to another.
        evict = threading.Thread(target=pool._evict, args=(self.key, files), daemon=True)
        self._finalizer = weakref.finalize(self, _in_process, os.getpid(), evict.start)
        self._finalizer.atexit = False

    def submit(self, job: Job, *args: Any, half: int | None = None, local: bool = False) -> Results:
        """Run `job(worker, resident, *args)`, as `Pool.submit` does."""
        self.check_open()
        return self.pool.submit(worker.visit, self.key, job, args, half=half, local=local)

    def change(self, job: Job, *args: Any) -> list[Any]:
        """Run a local job that alters the resident, and wait. Later workers get the change too."""
        self.check_open()
        return self.pool._record(self.key, pack((worker.visit, (self.key, job, args)))).result()

    @property
    def is_open(self) -> bool:
        """One that could not be built is not."""
        return self.key in self.pool._journals and not (self.built.done() and self.built.exception())

    def check_open(self) -> None:
        if self.built.done() and (failure := self.built.exception()):
            raise failure
        if not self.is_open:
            raise WanSPError("This model was closed and its weights are gone; load it again.")

    def close(self) -> None:
        self._finalizer.detach()
        self.pool._evict(self.key, self._files)


def _in_process(pid: int, action: Callable[[], object]) -> None:
    """A fork of the caller inherits its finalizers, but must leave its workers alone."""
    if os.getpid() == pid:
        action()


def _remove(files: Sequence[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):  # What is left goes with the scratch folder.
            file.unlink()
