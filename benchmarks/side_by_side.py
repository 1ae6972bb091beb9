"""Time variants against stock diffusers in one run, on two one-thread CPU ranks."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from links import run_on_link

from wan_sp.tools.planner.hardware import Rates

Work = Callable[[], torch.Tensor]

STOCK = "stock, one thread"


def is_rank() -> bool:
    return "RANK" in os.environ


def launch(*arguments: str, megabits: int | None = None) -> None:
    """Run this script again on two ranks."""
    ranks = [sys.executable, "-m", "wan_sp", "run", "--sp-degree", "2", "--devices", "cpu"]
    run_on_link([*ranks, sys.argv[0], *arguments], megabits)


def median_rates(samples: Sequence[Rates]) -> Rates:
    return Rates(*map(statistics.median, zip(*samples, strict=True)))


@dataclass
class Times:
    seconds: dict[str, list[float]]
    outputs: dict[str, torch.Tensor]

    def ratios(self, name: str, against: str = STOCK) -> list[float]:
        """Turn by turn."""
        return [theirs / ours for theirs, ours in zip(self.seconds[against], self.seconds[name], strict=True)]

    def report(self, title: str, predicted: Mapping[str, float] | None = None) -> None:
        print(f"\n{title}, medians of {len(self.seconds[STOCK])}\n")
        print("| | Seconds | Speed-up | Range | Largest difference | Plan's seconds |")
        print(f"|{'---|' * 6}")
        for name, times in self.seconds.items():
            ratios, median = self.ratios(name), statistics.median(times)
            error = (self.outputs[name] - self.outputs[STOCK]).abs().max()
            plan = (predicted or {}).get(name)
            print(
                f"| {name} | {median:.2f} | {statistics.median(ratios):.2f}x "
                f"| {min(ratios):.2f} to {max(ratios):.2f} "
                f"| {error:.0e} | {f'{plan:.2f} ({plan / median - 1:+.0%})' if plan else ''} |",
                flush=True,
            )


@torch.no_grad()
def take_turns(
    entries: Mapping[str, Work], repeats: int, between: Callable[[], None] = lambda: None
) -> Times:
    """So that a change in the machine's speed falls on all. The first turn warms up."""
    meet = dist.barrier if dist.is_initialized() else lambda: None
    times = Times({name: [] for name in entries}, {})
    for turn in range(1 + repeats):
        for name, work in entries.items():
            meet()
            start = time.perf_counter()
            times.outputs[name] = work()
            meet()
            if turn:
                times.seconds[name].append(time.perf_counter() - start)
        between()
    return times


def on_first_rank(work: Work) -> Work:
    return work if dist.get_rank() == 0 else lambda: torch.empty(0)


def race(title: str, stock: Work, variants: Mapping[str, Work], repeats: int) -> None:
    times = take_turns({STOCK: on_first_rank(stock), **variants}, repeats)
    if dist.get_rank() == 0:
        times.report(title)
