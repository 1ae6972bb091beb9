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

from wan_sp.sp_backend.device_speeds import SpeedsOption, find_speeds
from wan_sp.sp_backend.errors import InputError, Symptom, UnsupportedError
from wan_sp.sp_backend.link_check import check_links
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh, build_mesh
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.channel import Buffer
from wan_sp.sp_backend.pool.replay_log import Call
from wan_sp.sp_backend.pool.serialization import pack, unpack
from wan_sp.sp_backend.pool.symptoms import omitted_nccl_cause, symptoms_of, types_of
from wan_sp.sp_backend.torch_build import store_path
from wan_sp.sp_backend.transport_comparison import TransportRates, compare_transports

_CHECK_BYTES = 2**20


class Header(NamedTuple):
    """How a job is to be run. It leads the job's message."""

    cfg_rank: int | None = None
    """The CFG group that runs the job, or None for all the ranks."""
    session: int | None = None
    local: bool = False
    """The job uses no collective, so the group is still sound if it raises. It is never cancelled."""
    number: int = 0
    """The call's sequence number."""


class Cancelled(Exception):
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
        if omitted := omitted_nccl_cause(error):
            cause, trace = f"{cause}\nNCCL's last error: {omitted}", f"{trace}NCCL's last error: {omitted}\n"
        refusal = error if isinstance(error, (InputError, UnsupportedError)) else None
        return cls(cause, trace, refusal, types_of(error), symptoms_of(error, trace))


@dataclass
class Worker:
    """A job's first argument: where it runs, and what earlier jobs left there."""

    mesh: Mesh = field(init=False)
    """The ranks that run this job."""
    state: dict[Any, Any] = field(init=False)
    """The state of this job's session. Outside a session it starts empty each time."""
    memory: DeviceMemory = field(init=False)
    objects: dict[int, Any] = field(default_factory=dict)
    sessions: dict[int, dict[Any, Any]] = field(default_factory=dict)
    pool_mesh: Mesh | None = None
    cancelled: set[int] = field(default_factory=set)
    """The numbers of the cancelled calls. Another thread adds to it."""
    timer: Callable[[str], AbstractContextManager[None]] | None = None
    """While the ranks are profiled, it surrounds each job that they run together, given its name."""
    _header: Header = field(default_factory=Header)
    _mark: torch.cuda.Event | None = None

    def prepare(self, header: Header) -> None:
        self._header = header
        self.cancelled -= {number for number in self.cancelled.copy() if number < header.number}
        self.state = {} if header.session is None else self.sessions.setdefault(header.session, {})
        if self.pool_mesh:
            self.set_speeds(self.pool_mesh.sp.speeds)
            self.check_cancelled()  # A slower rank is waited for here, rather than within NCCL.

    def set_speeds(self, speeds: Speeds) -> None:
        """Have this job's shares of work follow these speeds of all the pool's ranks."""
        assert self.pool_mesh is not None
        pool_mesh = self.pool_mesh.at_speeds(speeds)
        self.mesh = pool_mesh if self._header.cfg_rank is None else pool_mesh.cfg_mesh()

    def keep_first(self, ranks: int) -> bool:
        """Leave the rest of this job to the first rank or the first half. Return whether this is of them."""
        rank = self.mesh.sp.rank
        self.mesh = Mesh.solo(self.mesh.device) if ranks == 1 else self.mesh.cfg_mesh()
        return rank < ranks

    def check_cancelled(self) -> None:
        """Raise `Cancelled` if the caller has cancelled this job. It is a collective of the job's ranks."""
        if self._header.local:
            return
        if self.mesh.device.type == "cuda":
            # What a GPU has been given cannot be taken back. Keep it one stretch ahead, and no more.
            earlier, self._mark = self._mark, torch.cuda.Event(blocking=True)
            self._mark.record()
            if earlier:
                earlier.synchronize()
        if self.mesh.sp.any(self._header.number in self.cancelled):
            raise Cancelled


def serve(
    receive: Callable[[], Sequence[Buffer]], reply: Callable[[Sequence[Buffer]], None], cancelled: set[int]
) -> None:
    worker = Worker(cancelled=cancelled)
    while True:
        _run(worker, receive(), reply)


def _run(worker: Worker, message: Sequence[Buffer], reply: Callable[[Sequence[Buffer]], None]) -> None:
    header: Header = pickle.loads(message[0])
    try:
        job, args = unpack(message[1:])
        span: AbstractContextManager[None] = nullcontext()
        if worker.timer is not None and not header.local:
            span = worker.timer(getattr(args[1] if job is call_method else job, "__name__", "job"))
        with span:
            worker.prepare(header)
            answer = pack(job(worker, *args))
    except Cancelled:
        reply(pack(Cancelled()))
    except Exception as error:  # noqa: BLE001 - the caller raises it again
        reply(pack(Failure.of(error)))
        if not header.local:
            # The others may be inside a collective. Going on would feed them the next job's data,
            # and leaving would give them errors that hide this one. The pool ends us all.
            threading.Event().wait()
    else:
        reply(answer)


# The pool's own jobs.


def init_device(worker: Worker, size: int, device: torch.device) -> None:
    """Initialize the device: the part of startup that needs no other rank, and is slow on a cold disk."""
    worker.memory = DeviceMemory(device, size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()


def join(worker: Worker, store: str, rank: int, size: int) -> None:
    """Join the other workers, and make the groups of every layout that a call may ask for."""
    device = worker.memory.device
    if size == 1:
        worker.pool_mesh = Mesh.solo(device)
        return
    dist.init_process_group("gloo", store=dist.FileStore(store_path(store), size), rank=rank, world_size=size)
    worker.pool_mesh = build_mesh([range(size)], device, is_supervised=True, cfg_groups=True)


def check_groups(worker: Worker) -> None:
    assert worker.pool_mesh is not None
    for group in worker.pool_mesh.groups:
        check_links(group, _CHECK_BYTES)
    worker.pool_mesh.calibrate()


def speeds(worker: Worker, wanted: SpeedsOption) -> Speeds:
    return find_speeds(wanted, worker.mesh.sp)


def measure_links(worker: Worker, size: int) -> tuple[str, dict[str, float]]:
    """Return the transport that carries tensors, and its speed for each kind of transfer."""
    group = worker.mesh.sp
    return group.transport if group.size > 1 else "", check_links(group, size, repeats=3)


def measure_transports(worker: Worker, size: int) -> TransportRates:
    return compare_transports(worker.mesh.sp, size)


def nothing(worker: Worker) -> None:
    pass


def create(worker: Worker, key: int, build: Call, changes: Sequence[Call]) -> None:
    """Build a remote object and make these changes to it. If one fails, nothing of it is kept."""
    job, args = build
    built = job(worker, *args)
    for job, args in changes:
        job(worker, built, *args)
    worker.objects[key] = built


def call_method(worker: Worker, key: int, job: Callable[..., Any], args: Sequence[Any]) -> Any:
    return job(worker, worker.objects[key], *args)


def destroy(worker: Worker, key: int) -> None:
    removed = worker.objects.pop(key, None)
    layers = weakref.WeakSet(removed.modules() if isinstance(removed, torch.nn.Module) else ())
    del removed
    if layers:  # Hooks can hold them in a cycle. A collection is slow, so it waits until it is needed.
        gc.collect()
    torch.cuda.empty_cache()


def end_session(worker: Worker, session: int) -> None:
    worker.sessions.pop(session, None)
    torch.cuda.empty_cache()  # The caller may share this GPU, and cannot use what we have cached.
