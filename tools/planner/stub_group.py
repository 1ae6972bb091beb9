"""A group with no peers, in which one rank's real code can be traced or timed alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from wan_sp.sp_backend.group import Group, Transfer
from wan_sp.tools.planner.counting import Work, WorkCounter
from wan_sp.tools.planner.simulator import Step, Trace, TraceEvent

T = TypeVar("T")


@dataclass
class Notes:
    """Cuts the work that a counter sees into the steps of a trace."""

    counter: WorkCounter
    steps: list[Step] = field(default_factory=list)

    def note(self, event: TraceEvent, *details: int) -> None:
        self.steps.append(Step(self.counter.work, event, *details))
        self.counter.work = Work()

    def finish(self) -> Trace:
        self.note("end")
        return Trace(self.steps, self.counter.peak)


@dataclass(frozen=True, eq=False)
class StubGroup(Group):
    """Every peer answers as this rank does."""

    notes: Notes | None = None
    """If given, transfers are only noted there. Otherwise the rank receives a copy of what it sends."""

    def start_all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Any:
        if self.notes:
            sent = send.nbytes - send_sizes[self.rank] * send.itemsize
            received = receive.nbytes - receive_sizes[self.rank] * receive.itemsize
            return _Posted(self.notes, sent, received, (send, receive))
        wanted, sent = receive.numel(), send.numel()
        receive.copy_((send if sent >= wanted else send.repeat(wanted // sent + 1))[:wanted])
        return Transfer(self)

    def start_send_recv(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> Any:
        if self.notes:
            sent, received = (sum(x.nbytes for x in flats.values()) for flats in (send, receive))
            return _Posted(self.notes, sent, received, (send, receive))
        for peer, flat in receive.items():
            flat.copy_(send[peer])
        return Transfer(self)

    def broadcast_object(self, value: T) -> T:
        return value

    def all_gather_object(self, value: T) -> list[T]:
        return [value] * self.size

    def _count(self, flags: Sequence[bool]) -> list[int]:
        return [flag * self.size for flag in flags]

    def barrier(self) -> None:
        pass


class _Posted:
    """A traced transfer. Like a real one, it keeps its buffers alive until it is awaited."""

    def __init__(self, notes: Notes, sent: int, received: int, buffers: object) -> None:
        self._notes, self._number, self._buffers = notes, len(notes.steps), buffers
        notes.note("post", self._number, sent, received)

    def wait(self) -> None:
        self._buffers = None
        self._notes.note("wait", self._number)
