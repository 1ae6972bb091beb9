"""The nodes against stock ComfyUI, in a real server. Run it as `python scripts/dev.py benchmark-comfyui`.

It times sampling on two one-thread workers, on an open and a held link, and Cancel, and loading the plugin.
Then it measures host memory. It needs Linux.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from links import link_name, run_on_link

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from racing import FLAGS, STEPS, race

from support.processes import PROGRAMS, python
from testbed.comfyui.graphs import Ours, Parallelized, Stock, latent, lora, sample, t2v
from testbed.comfyui.server import Node, Server, install

TIMED = 384, 12, 2
"""The width, heads and layers of the model in transformer.py, so that a held link is as slow for both."""
LATENT = (8, 48, 64)  # 6,144 tokens.
LARGE = 640, 5, 40
"""Those of a model of 1 GB, with as many layers as the 14B."""


def sampled(loaders: Stock | Parallelized, seed: int) -> Node:
    return t2v(loaders, lora, latent_image=latent(*LATENT), steps=STEPS, cfg=1.0, seed=seed)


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
        with Server(base, *FLAGS) as server, Server(base, *FLAGS) as other:
            race(sampled, server, other, repeats)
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
