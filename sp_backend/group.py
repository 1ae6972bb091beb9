"""A group of ranks and its two process groups. All traffic between ranks passes through this file.

Tensors go over `device_group`, which is NCCL or gloo, or over `rings` of shared memory. They travel as flat
bytes, which every transport takes in any dtype. Sizes, seeds and flags go over `cpu_group`, always gloo,
where a rank may wait for long.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from wan_sp.sp_backend import wire
from wan_sp.sp_backend.errors import UnsupportedError, WorkerError
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.sp_backend.recording.log import ALL_TO_ALL, BROADCAST, CONTROL, SWAP
from wan_sp.sp_backend.recording.recorder import CollectiveRecord, Recorder
from wan_sp.sp_backend.shm.rings import Rings

__waits_for_peers__ = True
"""Tells deadlock detection that a rank inside this module is waiting for other ranks, not computing."""

T = TypeVar("T")

CAUSE_KEY = "wan_sp/cause"
"""The key, in the store of `cpu_group`, under which a rank that aborts the group says why."""


class _NotPicklableError(UnsupportedError, TypeError):
    """A `TypeError` too, as pickle's own refusal is."""


@dataclass
class GroupState:
    """The mutable state of a group on this rank."""

    exchanges: Counter[int] = field(default_factory=Counter)
    """How many it has posted with each peer."""
    failure: str | None = None
    recorder: Recorder | None = None
    """While it is being profiled."""
    rates: GroupRates | None = None
    """Measured when the group is made, if it has several ranks."""
    exchange: str = "auto"
    """What self-attention is to send: see `attention/choice.py`."""


@dataclass
class Transfer:
    """A transfer in flight, like torch's `Work`.

    It keeps its buffers alive: do not touch them before `wait`.
    """

    group: "Group"
    works: list[Any] = field(default_factory=list)
    collective: CollectiveRecord | None = None
    _sent: list[Tensor] = field(default_factory=list)
    _landings: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def outgoing(self, flat: Tensor) -> Tensor:
        """The bytes that the backend should read, to send `flat`."""
        data = flat.view(torch.uint8)
        self._sent.append(data.to("cpu", copy=True) if self.group.staged else data)
        return self._sent[-1]

    def incoming(self, flat: Tensor) -> Tensor:
        """The bytes that the backend should write, to fill `flat`."""
        data = flat.view(torch.uint8)
        landing = torch.empty_like(data, device="cpu") if self.group.staged else data
        self._landings.append((data, landing))
        return landing

    def wait(self) -> None:
        if self.collective is None:
            self._finish()
        else:
            collective, self.collective = self.collective, None
            with collective.recorder.waiting_for(collective):
                self._finish()

    def _finish(self) -> None:
        with self.group._communicating(()):
            for work in self.works:
                work.wait()
        if self.group.staged:
            for data, landing in self._landings:
                data.copy_(landing)
        self.works, self._sent, self._landings = [], [], []


@dataclass(frozen=True, eq=False)
class Group:
    """Ranks that work together. Peers are named by their place in `ranks`, not by global rank."""

    device: torch.device
    ranks: tuple[int, ...] = (0,)
    rank: int = 0
    device_group: dist.ProcessGroup | None = None
    cpu_group: dist.ProcessGroup | None = None
    staged: bool = False
    """Whether `device_group` is gloo though the ranks are on GPUs."""
    is_supervised: bool = False
    """Whether another process gives all the ranks the same work, and ends them if one fails."""
    state: GroupState = field(default_factory=GroupState)
    known_speeds: tuple[float, ...] = ()
    rings: Rings | None = None
    """If there are any, tensors go over them instead of `device_group`."""
    size: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", len(self.ranks))

    @property
    def transport(self) -> str:
        """What carries tensors, by its name in `WAN_SP_TRANSPORT`."""
        return "shm" if self.rings else str(dist.get_backend(self.device_group))

    @property
    def speeds(self) -> tuple[float, ...]:
        """The ranks' relative speeds, which their shares of the work follow."""
        return self.known_speeds or (1.0,) * self.size

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def previous(self) -> int | None:
        return self.rank - 1 if self.rank > 0 else None

    @property
    def next(self) -> int | None:
        return self.rank + 1 if self.rank + 1 < self.size else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        """Return the group itself: a copy of a parallelized model works with the same ranks."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self.cpu_group is not None:
            raise _NotPicklableError(
                "A model that runs on several ranks cannot be pickled; use state_dict() or save_pretrained."
            )
        return vars(self)

    def _communicating(self, peers: Iterable[int] | None = None) -> "_ReportingCause":
        """Wrap every use of a process group, to count it and to report a lost connection's cause."""
        if self.state.failure:
            raise self._aborted_error()
        for peer in range(self.size) if peers is None else peers:
            self.state.exchanges[peer] += 1
        return _ReportingCause(self)

    def _aborted_error(self) -> WorkerError:
        return WorkerError(
            "These ranks are out of step since one failed alone; start the script again. "
            f"{self.state.failure}"
        )

    # On `device_group` or `rings`. Tensors are flat, contiguous, and on this rank's device.

    def start_all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer:
        transfer = Transfer(self)
        if self.device_group is None:
            receive.copy_(send)
            return transfer
        if (recorder := self.state.recorder) is not None:
            transfer.collective = recorder.post(
                ALL_TO_ALL, send.nbytes - send_sizes[self.rank] * send.itemsize
            )
        if self.rings:
            outgoing = dict(enumerate(send.split_with_sizes(send_sizes)))
            incoming = dict(enumerate(receive.split_with_sizes(receive_sizes)))
            own, own_place = outgoing.pop(self.rank), incoming.pop(self.rank)
            with self._communicating():
                transfer.works += self.rings.start(outgoing, incoming)
            own_place.copy_(own)
            return transfer
        landing, data = transfer.incoming(receive), transfer.outgoing(send)
        with self._communicating():
            work = dist.all_to_all_single(
                landing,
                data,
                [size * receive.itemsize for size in receive_sizes],
                [size * send.itemsize for size in send_sizes],
                group=self.device_group,
                async_op=True,
            )
        transfer.works.append(work)
        return transfer

    def start_send_recv(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> Transfer:
        """Start point-to-point transfers, as one batch so that NCCL cannot deadlock on their order."""
        transfer = Transfer(self)
        send, receive = ({peer: x for peer, x in flats.items() if x.numel()} for flats in (send, receive))
        if not (send or receive):
            return transfer
        if (recorder := self.state.recorder) is not None:
            transfer.collective = recorder.post(SWAP, sum(flat.nbytes for flat in send.values()))
        start: Callable[[], Sequence[Any]]
        if self.rings:
            start = partial(self.rings.start, send, receive)
        else:
            sides = ((dist.isend, transfer.outgoing, send), (dist.irecv, transfer.incoming, receive))
            operations = [
                dist.P2POp(operation, buffer(flat), self.ranks[peer], self.device_group)
                for operation, buffer, flats in sides
                for peer, flat in flats.items()
            ]
            start = partial(dist.batch_isend_irecv, operations)
        with self._communicating([*send, *receive]):
            transfer.works += start()
        return transfer

    def start_broadcast(self, flat: Tensor, source: int) -> Transfer:
        transfer = Transfer(self)
        if self.size > 1:
            if (recorder := self.state.recorder) is not None:
                transfer.collective = recorder.post(
                    BROADCAST, flat.nbytes * (self.size - 1) * (self.rank == source)
                )
            if self.rings:
                to_all = dict.fromkeys(set(range(self.size)) - {source}, flat)
                with self._communicating():
                    sides = (to_all, {}) if self.rank == source else ({}, {source: flat})
                    transfer.works += self.rings.start(*sides)
                return transfer
            data = transfer.outgoing(flat) if self.rank == source else transfer.incoming(flat)
            with self._communicating():
                transfer.works.append(
                    dist.broadcast(data, self.ranks[source], self.device_group, async_op=True)
                )
        return transfer

    # On `cpu_group`. Values are data, of the kinds that `wire.py` lists.

    def _control_call(self, sent: int = 0) -> contextlib.AbstractContextManager[None]:
        """Wrap a call on `cpu_group` in which this rank sends `sent` bytes to each other one."""
        recorder = self.state.recorder
        return self._communicating() if recorder is None else self._recorded_control_call(recorder, sent)

    @contextlib.contextmanager
    def _recorded_control_call(self, recorder: Recorder, sent: int) -> Iterator[None]:
        with recorder.blocked_in(CONTROL, sent * (self.size - 1)), self._communicating():
            yield

    def broadcast_object(self, value: T) -> T:
        """Return the leader's value on every rank."""
        if self.size == 1:
            return value
        message = wire.encode(value) if self.is_leader else bytearray()
        size = torch.tensor([len(message)], device="cpu")
        with self._control_call(len(message)):
            dist.broadcast(size, self.ranks[0], self.cpu_group)
            message = message or bytearray(int(size))
            dist.broadcast(_as_tensor(message), self.ranks[0], self.cpu_group)
        return value if self.is_leader else wire.decode(message)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        own = wire.encode(value)
        sizes = [torch.tensor([len(own)], device="cpu") for _ in self.ranks]
        with self._control_call(len(own)):
            dist.all_gather(sizes, sizes[self.rank].clone(), self.cpu_group)
            longest = max(map(int, sizes))  # gloo gathers only equal sizes.
            messages = [bytearray(longest) for _ in self.ranks]
            dist.all_gather(list(map(_as_tensor, messages)), _as_tensor(own.ljust(longest)), self.cpu_group)
        return list(map(wire.decode, messages))

    def any(self, flag: bool) -> bool:
        """Whether some rank's flag is set."""
        return self._count([flag])[0] > 0

    def all(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on every rank."""
        return [count == self.size for count in self._count(flags)]

    def _count(self, flags: Sequence[bool]) -> list[int]:
        """Return on how many ranks each flag is set."""
        if self.size == 1:
            return list(map(int, flags))
        counts = torch.tensor(list(map(int, flags)), device="cpu")
        with self._control_call(counts.nbytes):
            dist.all_reduce(counts, group=self.cpu_group)
        return counts.tolist()

    def barrier(self) -> None:
        if self.size > 1:
            with self._control_call():
                dist.barrier(self.cpu_group)


@dataclass
class _ReportingCause:
    """Raises the cause that a failed peer has left, in the place of a lost connection's error."""

    group: Group

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError) and self.group.cpu_group is not None:
            with contextlib.suppress(dist.DistError):
                if (store := self.group.cpu_group.get_group_store()).check([CAUSE_KEY]):
                    self.group.state.failure = store.get(CAUSE_KEY).decode()
                    raise self.group._aborted_error() from error


def _as_tensor(message: bytearray) -> Tensor:
    """Return a tensor that shares the message's memory."""
    return torch.frombuffer(message, dtype=torch.uint8)
