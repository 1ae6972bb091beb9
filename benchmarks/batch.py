"""What each video of `wan-sp generate --prompts` costs, over its own denoising and decoding.

A video's cost is the time from the file before it to its own, plus the encoding of its prompt. Its own
work is the pipeline's call and the waits for decoded frames, so the H.264 encoder counts against it. The
status is 1 if a video after the first is above the limit.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from transformer import CONFIG

from wan_sp.cli import batch
from wan_sp.cli.main import main
from wan_sp.pipelines import generate
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.tools import tiny_models

LIMIT = 1.1
FLAGS = "--height 256 --width 384 --frames 17 --steps 10 --seed 0 --sp-degree 2 --devices cpu"


def timed(items: Iterator[Any], seconds: list[float]) -> Iterator[Any]:
    """Yield the items, and add the time that they take to come to the last of `seconds`."""
    start = time.perf_counter()
    for item in items:
        seconds[-1] += time.perf_counter() - start
        yield item
        start = time.perf_counter()
    seconds[-1] += time.perf_counter() - start


def measure(folder: Path, videos: int) -> list[tuple[float, float]]:
    """Run the command, and return each video's cost and own work, in seconds."""
    denoise, encode_prompts, add = generate.denoise, generate.encode_prompts, batch.add
    encoded, own, ends = [], [], [time.perf_counter()]

    def timed_denoise(pipe: Any, **arguments: Any) -> Iterator[Any]:
        start = time.perf_counter()
        frames = denoise(pipe, **arguments)
        own.append(time.perf_counter() - start)
        return timed(frames, own)

    def timed_encode(*arguments: Any, **options: Any) -> Iterator[Any]:
        for text in encode_prompts(*arguments, **options):  # The negative prompt comes first.
            encoded.append(time.perf_counter())
            yield text

    def timed_add(*arguments: Any) -> Path:
        file = add(*arguments)
        ends.append(time.perf_counter())
        return file

    (folder / "prompts.txt").write_text("".join(f"{count} herons take off\n" for count in range(videos)))
    paths = [
        f"--model={folder / 'model'}",
        f"--prompts={folder / 'prompts.txt'}",
        f"--output={folder / 'out'}",
    ]
    with (
        patch_attr(generate, "denoise", timed_denoise),
        patch_attr(generate, "encode_prompts", timed_encode),
        patch_attr(batch, "add", timed_add),
    ):
        if status := main(["generate", *paths, *FLAGS.split()]):
            sys.exit(status)
    prompts = [0.0, *np.diff(encoded)[1:]]  # The first video's time holds its prompt's already.
    return list(zip(np.diff(ends) + prompts, own, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=4, help="2 or more")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = WanTransformer3DModel(**{**CONFIG, "text_dim": tiny_models.TEXT_WIDTH}).eval()
    with tempfile.TemporaryDirectory() as name, generate.quiet_loading():
        pipe = WanPipeline(transformer=model, vae=tiny_models.vae(), **tiny_models.text_components())
        pipe.save_pretrained(Path(name, "model"))
        times = measure(Path(name), args.videos)

    print("\n| Video | Cost, s | Denoising and decoding, s | Ratio |\n|---|---|---|---|")
    for number, (cost, work) in enumerate(times, 1):
        print(f"| {number} | {cost:.2f} | {work:.2f} | {cost / work:.3f}x |")
    worst = max(cost / work for cost, work in times[1:])
    print(f"\nAfter the first, the worst is {worst:.3f}x, and the limit is {LIMIT}x.")
    sys.exit(int(worst > LIMIT))
