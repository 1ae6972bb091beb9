"""A group of ranks and its two links. All traffic between ranks passes through this file.

Tensors go over the *data* link: NCCL on GPUs, gloo on CPUs, or gloo staged through host memory
for GPUs that cannot use NCCL. They travel as flat bytes, which every backend takes in any dtype.
Sizes, seeds and flags go over the *control* link, always gloo, where a rank may wait for long.
"""

import contextlib
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from wan_sp.sp_backend.errors import WorkerError
from wan_sp.sp_backend.recording.log import ALL_TO_ALL, BROADCAST, CONTROL, SWAP
from wan_sp.sp_backend.recording.recorder import Flight, Recorder

__waits_for_peers__ = True
"""Tells deadlock detection that a rank inside this module is waiting for other ranks, not computing."""

T = TypeVar("T")

CAUSE_KEY = "wan_sp/cause"
"""Where, in the store of the control link, a rank that gives the group up says why."""


@dataclass
class Record:
    """What has become of a group, on this rank."""

    exchanges: Counter[int] = field(default_factory=Counter)
    """How many it has posted with each peer."""
    failure: str | None = None
    recorder: Recorder | None = None
    """While it is being profiled."""


@dataclass
class Transfer:
    """Data in flight. It keeps its buffers alive; leave them alone until `wait` returns."""

    group: "Group"
    works: list[Any] = field(default_factory=list)
    flight: Flight | None = None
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
        if self.flight is None:
            self._finish()
        else:
            flight, self.flight = self.flight, None
            with flight.recorder.waiting_for(flight):
                self._finish()

    def _finish(self) -> None:
        with self.group._talking_to(()):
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
    data: dist.ProcessGroup | None = None
    control: dist.ProcessGroup | None = None
    staged: bool = False
    is_supervised: bool = False
    """Whether another process gives all the ranks the same work, and ends them if one fails."""
    record: Record = field(default_factory=Record)
    known_speeds: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def speeds(self) -> tuple[float, ...]:
        """Each rank's, of which only the ratios count. Shares of work follow them."""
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
        """A copy of a parallelised model works with the same ranks."""
        return self

    @contextlib.contextmanager
    def _talking_to(self, peers: Iterable[int] | None = None) -> Iterator[None]:
        """Surrounds every use of a link. A lost connection is put down to its cause, if that is known."""
        if self.record.failure:
            raise self._given_up()
        self.record.exchanges.update(range(self.size) if peers is None else peers)
        try:
            yield
        except RuntimeError as error:
            with contextlib.suppress(dist.DistError):
                if self.control is not None and (store := self.control.get_group_store()).check([CAUSE_KEY]):
                    self.record.failure = store.get(CAUSE_KEY).decode()
                    raise self._given_up() from error
            raise

    def _given_up(self) -> WorkerError:
        return WorkerError(
            "These ranks are out of step since one failed alone; start the script again. "
            f"{self.record.failure}"
        )

    # The data link. Tensors are flat, contiguous, and on this rank's device.

    def start_all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer:
        transfer = Transfer(self)
        if self.data is None:
            receive.copy_(send)
            return transfer
        if (recorder := self.record.recorder) is not None:
            transfer.flight = recorder.post(ALL_TO_ALL, send.nbytes - send_sizes[self.rank] * send.itemsize)
        landing, data = transfer.incoming(receive), transfer.outgoing(send)
        with self._talking_to():
            work = dist.all_to_all_single(
                landing,
                data,
                [size * receive.itemsize for size in receive_sizes],
                [size * send.itemsize for size in send_sizes],
                group=self.data,
                async_op=True,
            )
        transfer.works.append(work)
        return transfer

    def start_swap(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> Transfer:
        """Point-to-point transfers, posted as one batch so that NCCL cannot deadlock on their order."""
        transfer = Transfer(self)
        recorder = self.record.recorder
        if recorder is not None and any(flat.numel() for flat in (*send.values(), *receive.values())):
            transfer.flight = recorder.post(SWAP, sum(flat.nbytes for flat in send.values()))
        sides = ((dist.isend, transfer.outgoing, send), (dist.irecv, transfer.incoming, receive))
        operations = [
            dist.P2POp(operation, buffer(flat), self.ranks[peer], self.data)
            for operation, buffer, flats in sides
            for peer, flat in flats.items()
            if flat.numel()
        ]
        if operations:
            with self._talking_to(peer for *_, flats in sides for peer, x in flats.items() if x.numel()):
                transfer.works += dist.batch_isend_irecv(operations)
        return transfer

    def start_broadcast(self, flat: Tensor, source: int) -> Transfer:
        transfer = Transfer(self)
        if self.size > 1:
            if (recorder := self.record.recorder) is not None:
                transfer.flight = recorder.post(
                    BROADCAST, flat.nbytes * (self.size - 1) * (self.rank == source)
                )
            data = transfer.outgoing(flat) if self.rank == source else transfer.incoming(flat)
            with self._talking_to():
                transfer.works.append(dist.broadcast(data, self.ranks[source], self.data, async_op=True))
        return transfer

    # The control link. Values are anything that pickles.

    def _conferring(self, sent: object = None) -> contextlib.AbstractContextManager[None]:
        """Surrounds a call in which this rank tells each other one `sent`."""
        recorder = self.record.recorder
        return self._talking_to() if recorder is None else self._conferring_on_record(recorder, sent)

    @contextlib.contextmanager
    def _conferring_on_record(self, recorder: Recorder, sent: object) -> Iterator[None]:
        size = 0 if sent is None else sent.nbytes if isinstance(sent, Tensor) else len(pickle.dumps(sent))
        with recorder.blocked_in(CONTROL, size * (self.size - 1)), self._talking_to():
            yield

    def share(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            with self._conferring(value if self.is_leader else None):
                dist.broadcast_object_list(box, self.ranks[0], self.control)
        return box[0]

    def collect(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            with self._conferring(value):
                dist.all_gather_object(values, value, self.control)
        return values

    def any(self, flag: bool) -> bool:
        """Whether some rank's flag is set."""
        if self.size == 1:
            return flag
        count = torch.tensor([int(flag)], device="cpu")
        with self._conferring(count):
            dist.all_reduce(count, group=self.control)
        return bool(count)

    def barrier(self) -> None:
        if self.size > 1:
            with self._conferring():
                dist.barrier(self.control)
