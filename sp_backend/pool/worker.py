"""What a worker does: run one job after another, in the order in which they were submitted."""

import gc
import pickle
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from wan_sp.sp_backend.device_speeds import Wanted, find_speeds
from wan_sp.sp_backend.errors import InputError, Symptom, UnsupportedError
from wan_sp.sp_backend.link_check import try_links
from wan_sp.sp_backend.memory.manager import Room
from wan_sp.sp_backend.mesh import Mesh, build_mesh
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.channel import Buffer
from wan_sp.sp_backend.pool.serialization import pack, unpack
from wan_sp.sp_backend.pool.symptoms import symptoms_of, types_of

_TRIAL_BYTES = 2**20


class Header(NamedTuple):
    """How a job is to be run. It leads the job's message."""

    half: int | None = None
    """The half of the ranks that runs the job, or None for all of them."""
    generation: int | None = None
    local: bool = False
    """The job uses no collective, so the group is still sound if it raises. It is never abandoned."""
    number: int = 0
    """They rise from call to call."""


class Abandoned(Exception):
    """Ends a job on all of its ranks at one point, so the group stays sound. It is also the reply."""


class Failure(NamedTuple):
    """The reply of a job that raised."""

    cause: str
    traceback: str
    refusal: InputError | UnsupportedError | None
    """The error itself, if it is the caller's mistake rather than a fault."""
    error_types: frozenset[str]
    symptoms: frozenset[Symptom]

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Describe `error` in a form that the caller can always unpickle."""
        cause, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
        refusal = error if isinstance(error, (InputError, UnsupportedError)) else None
        return cls(cause, trace, refusal, types_of(error), symptoms_of(error, trace))


@dataclass
class Worker:
    """A job's first argument: where it runs, and what earlier jobs left there."""

    mesh: Mesh = field(init=False)
    """The ranks that run this job."""
    state: dict[Any, Any] = field(init=False)
    """What this job's generation keeps. Outside a generation it starts empty each time."""
    room: Room = field(init=False)
    residents: dict[int, Any] = field(default_factory=dict)
    generations: dict[int, dict[Any, Any]] = field(default_factory=dict)
    whole: Mesh | None = None
    abandoned: set[int] = field(default_factory=set)
    """The numbers of calls. Another thread adds to it."""
    stopwatch: Callable[[str], AbstractContextManager[None]] | None = None
    """While the ranks are profiled, it surrounds each job that they run together, given its name."""
    _header: Header = field(default_factory=Header)
    _mark: torch.cuda.Event | None = None

    def prepare(self, header: Header) -> None:
        self._header = header
        self.abandoned -= {number for number in self.abandoned.copy() if number < header.number}
        self.state = {} if header.generation is None else self.generations.setdefault(header.generation, {})
        if self.whole:
            self.pace(self.whole.sp.speeds)
            self.check_in()  # A slower rank is waited for here, rather than within NCCL.

    def pace(self, speeds: Speeds) -> None:
        """Have this job's shares of work follow these speeds of all the pool's ranks."""
        assert self.whole is not None
        whole = self.whole.at_speeds(speeds)
        self.mesh = whole if self._header.half is None else whole.halved()

    def check_in(self) -> None:
        """End the job here if its caller has abandoned it. All of its ranks must call this alike."""
        if self._header.local:
            return
        if self.mesh.device.type == "cuda":
            # What a GPU has been given cannot be taken back. Keep it one stretch ahead, and no more.
            earlier, self._mark = self._mark, torch.cuda.Event(blocking=True)
            self._mark.record()
            if earlier:
                earlier.synchronize()
        if self.mesh.sp.any(self._header.number in self.abandoned):
            raise Abandoned


def serve(
    receive: Callable[[], Sequence[Buffer]], reply: Callable[[Sequence[Buffer]], None], abandoned: set[int]
) -> None:
    worker = Worker(abandoned=abandoned)
    while True:
        _run(worker, receive(), reply)


def _run(worker: Worker, message: Sequence[Buffer], reply: Callable[[Sequence[Buffer]], None]) -> None:
    header: Header = pickle.loads(message[0])
    try:
        job, args = unpack(message[1:])
        span: AbstractContextManager[None] = nullcontext()
        if worker.stopwatch is not None and not header.local:
            span = worker.stopwatch(getattr(args[1] if job is visit else job, "__name__", "job"))
        with span:
            worker.prepare(header)
            answer = pack(job(worker, *args))
    except Abandoned:
        reply(pack(Abandoned()))
    except Exception as error:  # noqa: BLE001 - the caller raises it again
        reply(pack(Failure.of(error)))
        if not header.local:
            # The others may be inside a collective. Going on would feed them the next job's data,
            # and leaving would give them errors that hide this one. The pool ends us all.
            threading.Event().wait()
    else:
        reply(answer)


# The pool's own jobs.


def wake(worker: Worker, size: int, device: torch.device) -> None:
    """All of the start that needs no other rank, and may be slow on a cold disk."""
    worker.room = Room(device, size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()


def join(worker: Worker, store: str, rank: int, size: int) -> None:
    """Meet the other workers, and make the groups of every layout that a call may ask for."""
    device = worker.room.device
    if size == 1:
        worker.whole = Mesh.solo(device)
        return
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    worker.whole = build_mesh([range(size)], device, is_supervised=True, halves=True)


def try_groups(worker: Worker) -> None:
    assert worker.whole is not None
    for group in worker.whole.groups:
        try_links(group, _TRIAL_BYTES)


def speeds(worker: Worker, wanted: Wanted) -> Speeds:
    return find_speeds(wanted, worker.mesh.sp)


def measure_links(worker: Worker, size: int) -> tuple[str, dict[str, float]]:
    """What carries the tensors, and how fast."""
    group = worker.mesh.sp
    backend = str(dist.get_backend(group.data)) if group.data else ""
    return backend + " through host memory" * group.staged, try_links(group, size, repeats=3)


def nothing(worker: Worker) -> None:
    pass


def create(worker: Worker, key: int, build: Callable[..., Any], args: Sequence[Any]) -> None:
    worker.residents[key] = build(worker, *args)


def visit(worker: Worker, key: int, job: Callable[..., Any], args: Sequence[Any]) -> Any:
    return job(worker, worker.residents[key], *args)


def evict(worker: Worker, key: int) -> None:
    resident = worker.residents.pop(key, None)
    layers = weakref.WeakSet(resident.modules() if isinstance(resident, torch.nn.Module) else ())
    del resident
    if layers:  # Hooks can hold them in a cycle. A collection is slow, so it waits until it is needed.
        gc.collect()
    torch.cuda.empty_cache()


def end_generation(worker: Worker, generation: int) -> None:
    worker.generations.pop(generation, None)
    torch.cuda.empty_cache()  # The caller may share this GPU, and cannot use what we have cached.
