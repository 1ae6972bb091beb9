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


def timed(server: Server, loaders: Stock | Ours, seed: int, name: str) -> float:
    """By the server's clock. Asking it often would take a core from the workers, but none from stock."""
    prompt = server.queue(Node("ProbeSave", value=sampled(loaders, seed), name=name).prompt())
    messages = server.wait(prompt, pause=1)["status"]["messages"]
    first, *_, last = (report["timestamp"] for _, report in messages)
    return (last - first) / 1000


def race(server: Server, repeats: int) -> None:
    """They take turns, so that a change in the machine's speed falls on both. The first turn warms up."""
    entries = {"stock": Stock(), "ours": Ours(2)}
    turns = [[timed(server, x, seed, name) for name, x in entries.items()] for seed in range(1 + repeats)]
    outputs = [load_file(server.base / "output" / name)["value"] for name in entries]
    alone, ours = zip(*turns[1:], strict=True)
    ratios = [x / y for x, y in turns[1:]]
    print(f"A prompt of {2 * STEPS} forwards, medians of {repeats}")
    print(f"  stock, one thread   {statistics.median(alone):.2f} s")
    print(
        f"  two workers         {statistics.median(ours):.2f} s: {statistics.median(ratios):.2f}x "
        f"(goal 1.8), range {min(ratios):.2f} to {max(ratios):.2f}, "
        f"best against best {min(alone) / min(ours):.2f}x"
    )
    print(f"  largest difference  {(outputs[-1] - outputs[-2]).abs().max():.0e}")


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
        with Server(base, "--cache-lru", "20", "--use-pytorch-cross-attention") as server:
            race(server, repeats)
            cancel(server)


if __name__ == "__main__":
    main()
