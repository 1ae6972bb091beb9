"""Whole pipelines on two one-thread CPU ranks, with the transformer of `small_model.py` and a narrow VAE."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jobs
import numpy as np
import psutil
import torch
from driver import STOCK, link_name, main, planned, relaunched, report
from small_model import CASE, PIPELINES_FORWARD, held_link, median_rates, pipeline

import wan_sp
from wan_sp.cli import batch as batches
from wan_sp.cli.main import main as command
from wan_sp.pipelines import generate
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.tools.measure.runner import Variant, Work, take_turns, timed
from wan_sp.tools.measure.table import markdown
from wan_sp.tools.planner.predictor import Predictor
from wan_sp.tools.planner.tracing import TransformerTracer

STEPS = 2
FILLING = 4
"""The blocks until LongLive's cache is full."""
MAX_BATCH_COST = 1.1


@contextmanager
def saved_pipeline() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, generate.quiet_loading():
        pipeline().save_pretrained(folder)
        yield Path(folder)


def latents_of(pipe: Any) -> torch.Tensor:
    size = {"num_frames": CASE.frames, "height": CASE.height, "width": CASE.width}
    pipe.set_progress_bar_config(disable=True)
    options = {"generator": torch.Generator().manual_seed(0), "output_type": "latent"}
    return pipe("a heron takes off", **size, num_inference_steps=STEPS, **options).frames


def torchrun_rank(folder: str) -> None:
    """For `generation`, as a rank under torchrun: make a video for each line that comes in."""
    with wan_sp.init_mesh(devices="cpu") as mesh:
        pipe = wan_sp.WanSPPipeline.from_pretrained(folder, devices="cpu")
        while mesh.sp.broadcast_object(mesh.is_leader and sys.stdin.readline()):
            latents = latents_of(pipe)
            if mesh.is_leader:
                torch.save(latents, Path(folder, "latents.pt"))
                print("done", flush=True)


@contextmanager
def under_torchrun(folder: Path) -> Iterator[Work]:
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    words += ["--master-addr", "127.0.0.1", __file__, "torchrun-rank", str(folder)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ranks:

        def run() -> torch.Tensor:
            print(file=ranks.stdin, flush=True)
            if ranks.stdout.readline() != "done\n":
                raise RuntimeError("The ranks under torchrun failed.")
            return torch.load(folder / "latents.pt")

        try:
            yield timed(run)
        finally:
            ranks.communicate()


@relaunched()
def generation(links: Sequence[int] = (0, 450), repeats: int = 7) -> None:
    """A guided generation, from prompt to latents: stock, a pool, and the same script under torchrun.

    The decode is left to `vae.py`: so narrow a VAE puts stock on a slow CPU kernel, which would flatter us.
    """
    (megabits,), samples = links, []
    with (
        saved_pipeline() as folder,
        wan_sp.WanSPPipeline.from_pretrained(folder, sp_degree=2, devices="cpu") as ours,
        wan_sp.WanSPPipeline.from_pipe(ours, cfg_parallel=False) as plain,
    ):
        pool = ours.transformer.handle.pool
        pipes = {STOCK: pipeline(), "pool, cfg_parallel=False": plain, "pool": ours}
        variants = [Variant.of(name, timed(partial(latents_of, pipe))) for name, pipe in pipes.items()]
        variants.append(Variant("torchrun", partial(under_torchrun, folder)))
        measure = partial(pool.submit, jobs.rates, PIPELINES_FORWARD)
        outcomes = take_turns(
            variants, repeats, lambda: samples.append(measure().result()), keeps_going=False
        )
        with wan_sp.profile(ours) as profile:
            for _ in range(3):
                latents_of(ours)
        summary, link = str(profile), held_link(megabits) if megabits else pool.submit(jobs.link).result()[0]

    rates = [median_rates(each) for each in zip(*samples, strict=True)]
    step = partial(Predictor(TransformerTracer(PIPELINES_FORWARD)).step, link=link, is_guided=True)
    steps = step(rates[:1]), step(rates, speeds=(1, 1)), step(rates, speeds=(1, 1), cfg_parallel=True)
    seconds = {name: STEPS * each.seconds for name, each in zip(pipes, steps, strict=True)}
    report(f"A guided generation of {STEPS} steps, {link_name(megabits)}", outcomes, planned(seconds))
    print(f"\nThree more of the pool's generations:\n\n{summary}", flush=True)


def blocks_of(pipe: Any) -> Iterator[torch.Tensor]:
    """Yield the frames of each block of an endless video."""
    pipe.set_progress_bar_config(disable=True)
    video = {
        "height": 320,
        "width": 448,
        "num_frames": 10**6,
        "num_inference_steps": STEPS,
        "output_type": "pt",
    }
    generator = torch.Generator().manual_seed(0)
    with closing(pipe.stream("a heron", recipe="longlive", **video, generator=generator)) as frames:
        yield torch.stack(list(islice(frames, 9)))
        while True:
            yield torch.stack(list(islice(frames, 12)))


@relaunched()
def streaming(blocks: int = 7) -> None:
    """Block after block on two ranks against one, and whether time and memory stay flat over 10 x --blocks.

    Stock diffusers cannot stream, so the one rank is ours. A block is timed from its first step to its
    frames. Seven blocks are 81 frames.
    """
    with saved_pipeline() as folder, ExitStack() as running:
        load = partial(wan_sp.WanSPCausalPipeline.from_pretrained, folder, devices="cpu")
        pipes = {
            "one rank": running.enter_context(load(sp_degree=1)),
            "two ranks": running.enter_context(load(sp_degree=2)),
        }
        streams = {name: running.enter_context(closing(blocks_of(pipe))) for name, pipe in pipes.items()}
        pids, memory = [os.getpid(), *pipes["two ranks"].transformer.handle.pool.pids], []

        def note_memory() -> None:
            caller, *workers = (psutil.Process(pid).memory_info().rss / 2**20 for pid in pids)
            memory.append((caller, max(workers)))

        variants = [Variant.of(name, timed(partial(next, stream))) for name, stream in streams.items()]
        one, two = outcomes = take_turns(variants, 10 * blocks - 1, note_memory, keeps_going=False)
        report("A block", outcomes)
        for name, pipe in pipes.items():
            with closing(streams[name]), wan_sp.profile(pipe) as profile:
                list(islice(streams[name], 5))
            print(f"\nFive more blocks on {name}:\n\n{profile}\n")

    by_block = np.column_stack([one.seconds, two.seconds, two.speed_ups, memory[1:]])  # From block 1.
    rows = []
    for start, stop in ((FILLING, blocks), (9 * blocks + FILLING, 10 * blocks), (FILLING, 10 * blocks)):
        medians = np.median(by_block[start - 1 : stop - 1], axis=0)
        rows.append(
            [f"{start} to {stop - 1}", *"{:.2f} {:.2f} {:.2f}x {:.0f} {:.0f}".format(*medians).split()]
        )
    print(
        markdown(["Blocks", "One rank, s", "Two ranks, s", "Speed-up", "Caller, MiB", "A worker, MiB"], rows)
    )


def awaited(items: Iterator[Any], seconds: list[float]) -> Iterator[Any]:
    """Yield the items, and add the time that they take to come to the last of `seconds`."""
    start = time.perf_counter()
    for item in items:
        seconds[-1] += time.perf_counter() - start
        yield item
        start = time.perf_counter()
    seconds[-1] += time.perf_counter() - start


def costs_of_batch(folder: Path, videos: int) -> list[tuple[float, float]]:
    """Run the command, and return each video's cost and own work, in seconds."""
    denoise, encode_prompts, add = generate.denoise, generate.encode_prompts, batches.add
    encoded, own, ends = [], [], [time.perf_counter()]

    def timed_denoise(pipe: Any, **arguments: Any) -> Iterator[Any]:
        start = time.perf_counter()
        frames = denoise(pipe, **arguments)
        own.append(time.perf_counter() - start)
        return awaited(frames, own)

    def timed_encode(*arguments: Any, **options: Any) -> Iterator[Any]:
        for text in encode_prompts(*arguments, **options):  # The negative prompt comes first.
            encoded.append(time.perf_counter())
            yield text

    def timed_add(*arguments: Any) -> Path:
        file = add(*arguments)
        ends.append(time.perf_counter())
        return file

    (folder / "prompts.txt").write_text("".join(f"{count} herons take off\n" for count in range(videos)))
    paths = f"--model={folder}", f"--prompts={folder / 'prompts.txt'}", f"--output={folder / 'out'}"
    flags = "--height 256 --width 384 --frames 17 --steps 10 --seed 0 --sp-degree 2 --devices cpu"
    with (
        patch_attr(generate, "denoise", timed_denoise),
        patch_attr(generate, "encode_prompts", timed_encode),
        patch_attr(batches, "add", timed_add),
    ):
        if status := command(["generate", *paths, *flags.split()]):
            sys.exit(status)
    prompts = [0.0, *np.diff(encoded)[1:]]  # The first video's time holds its prompt's already.
    return list(zip(np.diff(ends) + prompts, own, strict=True))


def batch(videos: int = 4) -> None:
    """What each video of `wan-sp generate --prompts` costs, over its own denoising and decoding.

    A video's cost is the time from the file before it to its own, plus the encoding of its prompt. Its own
    work is the pipeline's call and the waits for decoded frames, so the H.264 encoder counts against it. The
    status is 1 if a video after the first is above the limit.
    """
    with saved_pipeline() as folder:
        times = costs_of_batch(folder, videos)
    rows = (
        [n, f"{cost:.2f}", f"{work:.2f}", f"{cost / work:.3f}x"] for n, (cost, work) in enumerate(times, 1)
    )
    print("\n" + markdown(["Video", "Cost, s", "Denoising and decoding, s", "Ratio"], rows))
    worst = max(cost / work for cost, work in times[1:])
    print(f"\nAfter the first, the worst is {worst:.3f}x, and the limit is {MAX_BATCH_COST}x.")
    sys.exit(int(worst > MAX_BATCH_COST))


if __name__ == "__main__":
    main(generation, streaming, batch, torchrun_rank)
