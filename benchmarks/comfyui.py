"""The nodes against stock ComfyUI, in a real server. Run it as `python scripts/dev.py benchmark-comfyui`.

It times sampling on two one-thread workers, on an open and a held link, and Cancel, and loading the plugin.
Then it measures host memory. It needs Linux.
"""

import argparse
import json
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from links import link_name, run_on_link
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.comfyui.graphs import Ours, Parallelized, Stock, latent, lora, sample, t2v
from support.comfyui.server import Node, Server, install
from support.processes import PROGRAMS, python

TIMED = 384, 12, 2
"""The width, heads and layers of the model in transformer.py, so that a held link is as slow for both."""
LATENT = (8, 48, 64)  # 6,144 tokens.
STEPS = 4
LARGE = 640, 5, 40
"""Those of a model of 1 GB, with as many layers as the 14B."""


def sampled(loaders: Stock | Parallelized, seed: int) -> Node:
    return t2v(loaders, lora, latent_image=latent(*LATENT), steps=STEPS, cfg=1.0, seed=seed)


def timed(servers: list[Server], loaders: Stock | Parallelized, seed: int, name: str) -> float:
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
            timed([server], Parallelized(2), seed, "ours"),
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


def cancel(server: Server) -> None:
    prompt = server.queue(Node("ProbeSave", value=sampled(Parallelized(2), 1000), name="cancelled").prompt())
    time.sleep(0.5)
    start = time.perf_counter()
    server.post("/interrupt", {})
    event = server.wait(prompt)["status"]["messages"][-1][0]
    print(f"Cancel in a forward: {time.perf_counter() - start:.2f} s to {event}")


def speed(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        base = install(Path(folder), *map(str, TIMED))
        report = python(PROGRAMS / "load_plugin.py", base / "custom_nodes/wan-sp", cwd=base).stdout
        print(f"Loading the plugin, not yet compiled: {json.loads(report)['seconds']:.3f} s")
        # Both models stay loaded between their turns, and stock gets its fastest attention on a CPU.
        flags = ("--cache-lru", "20", "--use-pytorch-cross-attention")
        with Server(base, *flags) as server, Server(base, *flags) as other:
            race(server, other, repeats)
            cancel(server)


def growth(server: Server, ours: Ours) -> tuple[int, int]:
    """How far the summed PSS of the server and its warm workers grows, in two prompts with a LoRA.

    The first figure is the peak. The second is the peak of the second prompt, when the model has been loaded.
    """
    server.run(sample(ours.model("tiny"), cfg=1.0))
    processes = [psutil.Process(pid) for pid in (server.process.pid, *server.workers)]
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(sum(process.memory_full_info().pss for process in processes))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    time.sleep(0.5)
    server.run(t2v(ours, lora, cfg=1.0, steps=2))
    loaded = len(samples)
    server.run(t2v(ours, lora, cfg=1.0, steps=2, seed=8))
    done.set()
    watcher.join()
    return max(samples) - samples[0], max(samples[loaded:]) - samples[0]


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        base = install(Path(folder), *map(str, LARGE))
        size = (base / "models/diffusion_models/t2v.safetensors").stat().st_size
        print(f"\nPeak growth of host memory, for a file of {size / 1e6:.0f} MB")
        for placement in ("shard", "offload"):
            for name, route in (("our loader", Ours), ("the stock loader and our node", Parallelized)):
                with Server(base) as server:
                    peak, later = growth(server, route(2, weight_placement=placement))
                print(
                    f"  {placement}, {name}: {peak / size:.2f}x, once loaded {later / size:.2f}x", flush=True
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", type=int, nargs="*", default=[0, 450], help="Mbit/s; 0 is the open link")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--on-link", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on_link:
        speed(args.repeats)
        sys.exit()
    for link in args.links:
        print(f"\nOn the {link_name(link)}", flush=True)
        run_on_link([sys.executable, __file__, "--on-link", "--repeats", str(args.repeats)], link)
    if not args.no_memory:
        memory()
