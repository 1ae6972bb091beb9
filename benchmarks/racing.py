"""Time a graph on two workers beside stock ComfyUI, in real servers. It needs `tests` on the path."""

import statistics
from collections.abc import Callable

from safetensors.torch import load_file

from testbed.comfyui.graphs import Parallelized, Stock
from testbed.comfyui.server import Node, Server

STEPS = 4
FLAGS = ("--cache-lru", "20", "--use-pytorch-cross-attention")
"""Both models stay loaded between their turns, and stock gets its fastest attention on a CPU."""


def timed(servers: list[Server], output: Node, name: str) -> float:
    """The slowest, by their own clocks. Asking often would take a core from workers, but none from stock."""
    prompt = Node("ProbeSave", value=output, name=name).prompt()
    seconds = []
    for server, queued in [(server, server.queue(prompt)) for server in servers]:
        messages = server.wait(queued, pause=1)["status"]["messages"]
        seconds.append((messages[-1][1]["timestamp"] - messages[0][1]["timestamp"]) / 1000)
    return max(seconds)


def race(
    sampled: Callable[[Stock | Parallelized, int], Node], server: Server, other: Server, repeats: int
) -> None:
    """They take turns, so that a change in the machine's speed falls on all. The first turn warms up.

    Two stock servers at once share nothing but the machine, so they show what its two cores can give.
    """
    turns = [
        (
            timed([server, other], sampled(Stock(), 100 + seed), "both") / 2,
            timed([server], sampled(Stock(), seed), "stock"),  # It leaves a core for the other's tidying up.
            timed([server], sampled(Parallelized(2), seed), "ours"),
        )
        for seed in range(1 + repeats)
    ]
    both, alone, ours = zip(*turns[1:], strict=True)
    print(f"A prompt of {STEPS} steps at guidance 1 with a LoRA, medians of {repeats}")
    print(f"  stock, one thread: {statistics.median(alone):.2f} s")
    for name, times in (("two workers", ours), ("two stock servers, for each prompt", both)):
        ratios = [x / y for x, y in zip(alone, times, strict=True)]
        print(
            f"  {name}: {statistics.median(times):.2f} s, {statistics.median(ratios):.2f}x, "
            f"range {min(ratios):.2f} to {max(ratios):.2f}, best against best {min(alone) / min(times):.2f}x"
        )
    outputs = [load_file(server.base / "output" / name)["value"] for name in ("ours", "stock")]
    print(f"  largest difference: {(outputs[0] - outputs[1]).abs().max():.0e}")
