"""Sampling on two one-thread workers against stock ComfyUI on one thread, in one real server.

Also how long Cancel takes, and loading the plugin. Run it as `python scripts/dev.py benchmark-comfyui`.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.comfyui.graphs import Ours, Stock, latent, t2v
from support.comfyui.server import Node, Server, install
from support.processes import PROGRAMS, python

WIDTH, LAYERS = 512, 4
LATENT = (5, 40, 64)  # 3,200 tokens.
STEPS = 2  # With guidance, four forwards.


def sampled(loaders: Stock | Ours, seed: int) -> Node:
    return t2v(loaders, latent_image=latent(*LATENT), steps=STEPS, seed=seed)


def timed(servers: list[Server], loaders: Stock | Ours, seed: int, name: str) -> float:
    """The slowest, by their own clocks. Asking often would take a core from workers, but none from stock."""
    prompt = Node("ProbeSave", value=sampled(loaders, seed), name=name).prompt()
    seconds = []
    for server, queued in [(server, server.queue(prompt)) for server in servers]:
        messages = server.wait(queued, pause=1)["status"]["messages"]
        seconds.append((messages[-1][1]["timestamp"] - messages[0][1]["timestamp"]) / 1000)
    return max(seconds)


def race(server: Server, other: Server, repeats: int) -> None:
    """They take turns, so that a change in the machine's speed falls on all. The first turn warms up.

    Two stock servers at once share nothing but the machine, so they show what its two cores can give.
    """
    turns = [
        (
            timed([server, other], Stock(), 100 + seed, "both") / 2,
            timed([server], Stock(), seed, "stock"),  # It leaves a core for the other server's tidying up.
            timed([server], Ours(2), seed, "ours"),
        )
        for seed in range(1 + repeats)
    ]
    both, alone, ours = zip(*turns[1:], strict=True)
    print(f"A prompt of {2 * STEPS} forwards, medians of {repeats}")
    print(f"  stock, one thread: {statistics.median(alone):.2f} s")
    for name, times in (("two workers (goal 1.8)", ours), ("two stock servers, for each prompt", both)):
        ratios = [x / y for x, y in zip(alone, times, strict=True)]
        print(
            f"  {name}: {statistics.median(times):.2f} s, {statistics.median(ratios):.2f}x, "
            f"range {min(ratios):.2f} to {max(ratios):.2f}, best against best {min(alone) / min(times):.2f}x"
        )
    outputs = [load_file(server.base / "output" / name)["value"] for name in ("ours", "stock")]
    print(f"  largest difference: {(outputs[0] - outputs[1]).abs().max():.0e}")


def cancel(server: Server) -> None:
    prompt = server.queue(Node("ProbeSave", value=sampled(Ours(2), 1000), name="cancelled").prompt())
    time.sleep(0.5)
    start = time.perf_counter()
    server.post("/interrupt", {})
    event = server.wait(prompt)["status"]["messages"][-1][0]
    print(f"Cancel in a forward: {time.perf_counter() - start:.2f} s to {event} (goal 1)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        base = install(Path(folder), str(WIDTH), str(LAYERS))
        report = python(PROGRAMS / "load_plugin.py", base / "custom_nodes/wan-sp", cwd=base).stdout
        print(f"Loading the plugin, not yet compiled: {json.loads(report)['seconds']:.3f} s (goal 0.2)")
        # Both models stay loaded between their turns, and stock gets its fastest attention on a CPU.
        flags = ("--cache-lru", "20", "--use-pytorch-cross-attention")
        with Server(base, *flags) as server, Server(base, *flags) as other:
            race(server, other, repeats)
            cancel(server)


if __name__ == "__main__":
    main()
