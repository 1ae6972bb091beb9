"""Run variants of one piece of work in turns, and compare their times and results with stock's.

Taking turns makes a change in the machine's speed fall on all of them. A variant whose workers fail is
dropped, and the pool starts fresh workers for the others.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import WorkerError
from wan_sp.sp_backend.group import Group

FP32_TOLERANCE = 1e-4


class Sample(NamedTuple):
    """One run of a variant."""

    output: Tensor | None = None
    """None if this run is not to be compared."""
    seconds: float = 0.0
    peak_bytes: int = 0
    parts: Mapping[str, float] = {}
    """Any other figures of the run, such as the seconds of each of its stages."""


Work = Callable[[int], Sample]
"""Runs once, given the number of the turn. Turn 0 warms up: its result counts, and its time does not."""


class Reference(NamedTuple):
    """Stock's result and times, taken beforehand."""

    output: Tensor
    seconds: Sequence[float]
    error: float = 0.0
    """How far the timed runs were from `output`. A variant may be twice as far."""

    @classmethod
    def of(cls, work: Work, repeats: int) -> "Reference":
        _, first, *others = map(work, range(1 + repeats))
        assert first.output is not None
        return cls(first.output, [sample.seconds for sample in (first, *others)])

    def against(self, in_fp32: Tensor) -> "Reference":
        """Return the reference for a 16-bit run, given stock's result in fp32."""
        return Reference(in_fp32, self.seconds, relative_error(self.output, in_fp32))


class Variant(NamedTuple):
    name: str
    set_up: Callable[[], AbstractContextManager[Work]]
    tolerance: float = FP32_TOLERANCE
    """The relative error that it may have."""
    obstacle: str | None = None
    """Why it cannot run, where that is known beforehand."""
    reference: Callable[[], Reference] | None = None
    """Runs stock before the set-up, where the two cannot stay loaded side by side."""

    @classmethod
    def of(cls, name: str, work: Work, tolerance: float = FP32_TOLERANCE) -> "Variant":
        """Return a variant that needs no set-up."""
        return cls(name, lambda: nullcontext(work), tolerance)


@dataclass
class Outcome:
    variant: Variant
    failure: Exception | None = None
    samples: list[Sample] = field(default_factory=list)
    """The timed runs, without their outputs."""
    stock: "Outcome | Reference | None" = field(default=None, repr=False, compare=False)
    errors: list[float] = field(default_factory=list)

    @property
    def has_run(self) -> bool:
        return not (self.variant.obstacle or self.failure)

    @property
    def seconds(self) -> list[float]:
        return [sample.seconds for sample in self.samples]

    @property
    def speed_ups(self) -> list[float]:
        """Stock's time over this variant's, turn by turn."""
        stock = self.stock.seconds if self.stock else ()
        return [theirs / own for theirs, own in zip(stock, self.seconds, strict=False)]

    @property
    def error(self) -> float | None:
        """The largest relative error, NaN if any run had one, or None if no run was compared."""
        return float(torch.tensor(self.errors, dtype=torch.float64).max()) if self.errors else None

    @property
    def allowed_error(self) -> float:
        return max(self.variant.tolerance, 2 * self.stock.error if isinstance(self.stock, Reference) else 0.0)

    @property
    def is_wrong(self) -> bool:
        return self.error is not None and not self.error <= self.allowed_error  # NaN is wrong too.


def take_turns(
    variants: Sequence[Variant],
    repeats: int,
    after_turn: Callable[[], object] = lambda: None,
    keeps_going: bool = True,
) -> list[Outcome]:
    """Warm the variants up, and time each `repeats` times.

    The first is stock, unless they have references. Without `keeps_going`, a worker's failure is raised.
    """
    outcomes, works = [Outcome(variant) for variant in variants], {}
    with ExitStack() as stack:
        for index, outcome in enumerate(outcomes):
            if outcome.has_run:
                with _noting_failure(outcome, keeps_going):
                    reference = outcome.variant.reference
                    outcome.stock = reference() if reference else outcomes[0]
                    works[index] = stack.enter_context(outcome.variant.set_up())
        for turn in range(1 + repeats):
            expected = None
            for index, work in works.items():
                if (outcome := outcomes[index]).has_run:
                    with _noting_failure(outcome, keeps_going):
                        _record(outcome, turn, sample := work(turn), expected)
                        expected = sample.output if outcome is outcome.stock else expected
            after_turn()
    return outcomes


@contextmanager
def _noting_failure(outcome: Outcome, keeps_going: bool) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        if not keeps_going:
            raise
        outcome.failure = error.with_traceback(None)  # Its frames would keep the variant's tensors alive.


def _record(outcome: Outcome, turn: int, sample: Sample, expected: Tensor | None) -> None:
    if turn:
        outcome.samples.append(sample._replace(output=None))
    if isinstance(outcome.stock, Reference):
        expected = outcome.stock.output
    if sample.output is not None and expected is not None:
        outcome.errors.append(relative_error(sample.output, expected))


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference, over the norm of what is expected."""
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def timed(
    function: Callable[[], Tensor | None], device: torch.device = CPU, group: Group | None = None
) -> Work:
    """Return work that times `function` in this process. The ranks of a `group` start and end together."""

    def meet() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        if group:
            group.barrier()

    def work(turn: int) -> Sample:
        meet()
        start = time.perf_counter()
        output = function()
        meet()
        return Sample(output, time.perf_counter() - start)

    return work
