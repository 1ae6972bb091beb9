"""Block after block on two ranks against one, and whether time and memory stay flat at ten times the length.

Stock diffusers cannot stream, so the one rank is ours. A block is timed from its first step to its frames.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

import psutil
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from generation import STEP
from links import run_on_link

from wan_sp import WanSPCausalPipeline, profile
from wan_sp.pipelines.generate import quiet_loading
from wan_sp.tools import tiny_models

REQUEST = {"recipe": "longlive", "height": 320, "width": 448, "num_inference_steps": 2, "output_type": "pt"}
FILLING = 4
"""The blocks until LongLive's cache is full."""


def stream(pipe: Any) -> Iterator[torch.Tensor]:
    pipe.set_progress_bar_config(disable=True)
    return pipe.stream("a heron", **REQUEST, num_frames=10**6, generator=torch.Generator().manual_seed(0))


def compare(length: int) -> None:
    torch.manual_seed(0)
    parts = {"transformer": WanTransformer3DModel(**STEP.config).eval(), "vae": tiny_models.vae()}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running, quiet_loading():
        WanPipeline(**parts, **tiny_models.text_components()).save_pretrained(folder)
        one, two = (
            running.enter_context(WanSPCausalPipeline.from_pretrained(folder, sp_degree=n, devices="cpu"))
            for n in (1, 2)
        )
        workers = [psutil.Process(pid) for pid in two.transformer.handle.pool.pids]
        streams, rows = [stream(one), stream(two)], []
        for block in range(10 * length):  # They take turns, so a change in the machine's speed falls on both.
            seconds, frames = [], []
            for each in streams:
                start = time.perf_counter()
                frames.append(torch.stack(list(islice(each, 12 if block else 9))))
                seconds.append(time.perf_counter() - start)
            memory = [x.memory_info().rss / 2**20 for x in (psutil.Process(), *workers)]
            rows.append((*seconds, seconds[0] / seconds[1], memory[0], max(memory[1:])))
        profiles = []
        for pipe, each in zip((one, two), streams, strict=True):
            with closing(each), profile(pipe) as recorded:
                list(islice(each, 5 * 12))
            profiles.append(str(recorded))

    print("| Blocks | One rank, s | Two ranks, s | Speed-up | Caller, MiB | A worker, MiB |")
    print(f"|{'---|' * 6}")
    for blocks in (
        range(FILLING, length),
        range(9 * length + FILLING, 10 * length),
        range(FILLING, len(rows)),
    ):
        medians = map(statistics.median, zip(*(rows[block] for block in blocks), strict=True))
        print(
            "| {} to {} | {:.2f} | {:.2f} | {:.2f}x | {:.0f} | {:.0f} |".format(
                blocks[0], blocks[-1], *medians
            )
        )
    print(f"\nThe last frames differ by {(frames[0] - frames[1]).abs().max():.0e}.")
    print("\nFive more blocks of each:", *profiles, sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=7, help="of the short video; 7 are 81 frames")
    parser.add_argument("--on-one-thread", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on_one_thread:
        compare(args.blocks)
    else:
        run_on_link([sys.executable, __file__, "--blocks", str(args.blocks), "--on-one-thread"], None)
