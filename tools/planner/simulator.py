"""Simulate the ranks' traces against their rates and a link.

Each rank has a clock. An exchange starts once every rank has posted it and the link is free, and
costs a rank only the time for which it then has to wait. So what is hidden follows from the order
of the traced code.
"""

from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from wan_sp.sp_backend.rates import split_launch
from wan_sp.tools.planner.counting import Work
from wan_sp.tools.planner.hardware import Link, Rates

TraceEvent = Literal["post", "wait", "block", "prefetch", "round", "end"]


class Step(NamedTuple):
    """Some work, and what ends it."""

    work: Work
    event: TraceEvent
    exchange: int = 0
    """Which one is posted or awaited."""
    sent: int = 0
    received: int = 0


class Trace(NamedTuple):
    """What one rank does in one call."""

    steps: Sequence[Step]
    peak: int
    """Bytes of activations."""

    @property
    def work(self) -> Work:
        return sum((step.work for step in self.steps), Work())

    @property
    def sent(self) -> int:
        return sum(step.sent for step in self.steps)


class Timing(NamedTuple):
    seconds: float
    waiting: float
    """Of those, how long even the busiest rank stands idle."""


def play(
    traces: Sequence[Trace],
    rates: Sequence[Rates],
    link: Link,
    placement: str = "replicate",
    blocks: Sequence[int] = (),
    is_hidden: bool = True,
) -> Timing:
    """Simulate one trace for each rank, all with the same events.

    `blocks` are the bytes of each one's weights that are streamed, by `placement`. Unless `is_hidden`, each
    exchange is awaited as soon as it is posted, as in plain Ulysses.
    """
    ranks = len(traces)
    clocks, busy = [0.0] * ranks, [0.0] * ranks
    arrivals: dict[int, float] = {}
    link_is_free = 0.0
    streamed = deque(index for index, size in enumerate(blocks) if size and placement != "replicate")
    coming: list[float] | None = None  # When each rank will have the next streamed block's weights.
    block, launched = -1, 0.0  # The block that runs, and when the host can begin the next.
    launch = 1 / min(own.launches for own in rates)
    if ranks > 1:
        launch = split_launch(launch)

    def exchange(sent: Sequence[float], received: Sequence[float]) -> float:
        nonlocal link_is_free
        if size := sum(sent) if link.is_shared else max(*sent, *received):
            link_is_free = max(link_is_free, *clocks) + link.latency + size / link.rate
        return link_is_free

    def fetch() -> list[float]:
        size = blocks[streamed[0]]
        if placement == "offload":
            return [clock + size / own.from_file for clock, own in zip(clocks, rates, strict=True)]
        others = [size * (ranks - 1) / ranks] * ranks
        return [exchange(others, others)] * ranks

    for steps in zip(*(trace.steps for trace in traces), strict=True):
        for rank, step in enumerate(steps):
            seconds = rates[rank].seconds(step.work)
            clocks[rank] += seconds
            busy[rank] += seconds
        event, number, ready = steps[0].event, steps[0].exchange, clocks
        if event == "post":
            arrivals[number] = exchange([step.sent for step in steps], [step.received for step in steps])
        if event == "wait" or (event == "post" and not is_hidden):
            ready = [arrivals[number]] * ranks
        elif event == "block":
            block, clocks = block + 1, [max(clock, launched) for clock in clocks]
            if streamed and streamed[0] == block:
                ready, coming = coming or fetch(), None
                streamed.popleft()
            launched = max(*clocks, *ready) + launch
        clocks = list(map(max, clocks, ready))
        is_clear = event == ("prefetch" if ranks > 1 else "block")  # Of the block's exchange.
        if is_clear and streamed and not coming and (placement == "offload" or streamed[0] == block + 1):
            coming = fetch()
    return Timing(max(clocks), max(clocks) - max(busy))
