"""Long-lived workers, one per device, that run jobs for a caller which is not itself a rank.

A job is an importable function. Each rank calls it with its `Worker` and the job's arguments.
Submitting never blocks. Workers start at the first call, and after a failure the next call starts
fresh ones and rebuilds the residents in them.
"""

import contextlib
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.partition import split
from wan_sp.sp_backend.pool import worker
from wan_sp.sp_backend.pool.channel import Buffer
from wan_sp.sp_backend.pool.crew import Crew
from wan_sp.sp_backend.pool.packing import pack
from wan_sp.sp_backend.pool.results import Results
from wan_sp.sp_backend.pool.worker import Header

Job = Callable[..., Any]


class Pool:
    _shared: ClassVar[MutableMapping[tuple[torch.device, ...], "Pool"]] = weakref.WeakValueDictionary()
    _shared_lock = threading.Lock()

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = tuple(devices)
        self.linger = 0.0  # Seconds for which the workers wait for another resident, once the last is gone.
        self._lock = threading.RLock()
        self._latest_gone: int | None = None
        self._keys = itertools.count()
        self._thread = threading.local()
        self._journals: dict[int, list[Sequence[Buffer]]] = {}
        self._crew: Crew | None = None
        self._scratch: Path | None = None
        self._cleanup = contextlib.ExitStack()
        weakref.finalize(self, _in_process, os.getpid(), self._cleanup.close)

    @classmethod
    def shared(cls, devices: Sequence[torch.device]) -> "Pool":
        """The one pool that serves all models on these devices."""
        with cls._shared_lock:
            return cls._shared.setdefault(tuple(devices), cls(devices))

    @property
    def pids(self) -> list[int]:
        """The process of each rank, or nothing while no workers run."""
        return self._crew.pids if self._crew and not self._crew.failure else []

    @property
    def scratch(self) -> Path:
        """A private folder that goes with the pool, even if this process is killed."""
        with self._lock:
            if self._scratch is None:
                self._scratch = Path(tempfile.mkdtemp(prefix="wan-sp-"))
                self._cleanup.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            return self._scratch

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

    def generation(self) -> "Generation":
        return Generation(self)

    def close(self) -> None:
        """End the workers, and forget what lived in them."""
        with self._lock:
            self._cleanup.close()
            self._journals.clear()
            self._crew = self._scratch = None

    def _running(self) -> Crew:
        with self._lock:
            if self._crew is None or self._crew.failure:
                self._crew = Crew(self.devices, self.scratch)
                self._cleanup.callback(self._crew.stop)
                for job in itertools.chain(*self._journals.values()):
                    self._crew.submit(Header(), self._to_all(job))
            return self._crew

    def _to_all(self, job: Sequence[Buffer]) -> dict[int, Sequence[Buffer]]:
        return dict.fromkeys(range(len(self.devices)), job)

    def _record(self, key: int, job: Sequence[Buffer]) -> Results:
        """Run a local job now, and again in any later workers."""
        with self._lock:
            crew = self._running()
            self._journals.setdefault(key, []).append(job)
            return crew.submit(Header(local=True), self._to_all(job))

    def _evict(self, key: int, files: Sequence[Path]) -> None:
        with self._lock:
            if self._journals.pop(key, None) is None:
                return
            self._latest_gone = key
            if not (self._journals or self.linger):
                self.close()
            elif self._crew:
                evicted = self._crew.submit(Header(local=True), self._to_all(pack((worker.evict, (key,)))))
                evicted.add_done_callback(lambda _: _remove(files))
                if not self._journals:
                    timer = threading.Timer(self.linger, self._close_if_empty_since, (key,))
                    timer.daemon = True
                    timer.start()

    def _close_if_empty_since(self, key: int) -> None:
        with self._lock:
            if not self._journals and self._latest_gone == key:
                self.close()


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
        packed = pack((worker.visit, (self.key, job, args)))
        try:
            return self.pool._record(self.key, packed).result()
        except WanSPError:
            with self.pool._lock:
                journal = self.pool._journals.get(self.key, [])
                journal[:] = [entry for entry in journal if entry is not packed]
            raise

    @property
    def is_open(self) -> bool:
        return self.key in self.pool._journals

    def check_open(self) -> None:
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
