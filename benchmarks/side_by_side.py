"""Time contenders against stock diffusers in one run, on two one-thread CPU ranks."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

Work = Callable[[], torch.Tensor]

STOCK = "stock, one thread"


def is_rank() -> bool:
    return "RANK" in os.environ


def launch(*arguments: str, megabits: int | None = None) -> None:
    """Run this script again on two ranks, perhaps in a network namespace whose loopback is held."""
    command = [sys.executable, "-m", "wan_sp", "run", "--sp-degree", "2", "--devices", "cpu"]
    command += [sys.argv[0], *arguments]
    if megabits:
        hold = f"ip link set lo up && tc qdisc add dev lo root tbf rate {megabits}mbit burst 256kb latency 2s"
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{hold} && exec "$@"', "sh", *command]
    subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)


@torch.no_grad()
def race(title: str, stock: Work, contenders: Mapping[str, Work], repeats: int) -> None:
    """They take turns, so that a change in the machine's speed falls on all. The first turn warms up."""
    is_first = dist.get_rank() == 0
    entries = {STOCK: stock if is_first else lambda: torch.empty(0), **contenders}
    seconds: dict[str, list[float]] = {name: [] for name in entries}
    outputs = {}
    for _ in range(1 + repeats):
        for name, work in entries.items():
            dist.barrier()
            start = time.perf_counter()
            outputs[name] = work()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    if not is_first:
        return
    print(f"\n{title}, medians of {repeats}\n")
    print(
        "| | Seconds | Speed-up | Range | Best against best | Largest difference |\n|---|---|---|---|---|---|"
    )
    for name, (_, *times) in seconds.items():
        ratios = [alone / ours for alone, ours in zip(seconds[STOCK][1:], times, strict=True)]
        best = min(seconds[STOCK][1:]) / min(times)
        error = (outputs[name] - outputs[STOCK]).abs().max()
        print(
            f"| {name} | {statistics.median(times):.2f} | {statistics.median(ratios):.2f}x "
            f"| {min(ratios):.2f} to {max(ratios):.2f} | {best:.2f}x | {error:.0e} |",
            flush=True,
        )
