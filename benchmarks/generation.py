"""A whole guided generation, from prompt to latents: stock, a pool, and the same script under torchrun.

The transformer is that of `transformer.py`. The decode is left to `vae.py`: a VAE narrow enough to match
this transformer puts stock on a slow CPU kernel, which would flatter us.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import WanPipeline, WanTransformer3DModel
from links import link_name, run_on_link
from side_by_side import STOCK, Work, median_rates, take_turns
from transformer import CONFIG, FORWARD, link_of

import wan_sp
from wan_sp.pipelines.generate import quiet_loading
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.tools import tiny_models
from wan_sp.tools.planner.hardware import Link, Rates
from wan_sp.tools.planner.measuring import measure_rates
from wan_sp.tools.planner.predictor import Predictor

STEPS = 2
STEP = replace(FORWARD, config={**CONFIG, "text_dim": tiny_models.TEXT_WIDTH})
POOL, TORCHRUN, SEQUENCE = "pool", "torchrun", "pool, cfg_parallel=False"


def generate(pipe: Any) -> torch.Tensor:
    frames, rows, columns = FORWARD.latents
    size = {"num_frames": 4 * frames - 3, "height": 8 * rows, "width": 8 * columns}
    pipe.set_progress_bar_config(disable=True)
    options = {"generator": torch.Generator().manual_seed(0), "output_type": "latent"}
    return pipe("a heron takes off", **size, num_inference_steps=STEPS, **options).frames


def serve(folder: Path) -> None:
    """As a rank under torchrun: make a video for each line that comes in, and save the last."""
    with wan_sp.init_mesh(devices="cpu") as mesh:
        pipe = wan_sp.WanSPPipeline.from_pretrained(folder, devices="cpu")
        while mesh.sp.broadcast_object(mesh.sp.is_leader and sys.stdin.readline()):
            video = generate(pipe)
            if mesh.sp.is_leader:
                print("done", flush=True)
        if mesh.sp.is_leader:
            torch.save(video, folder / "video.pt")


@contextmanager
def under_torchrun(folder: Path) -> Iterator[Work]:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", __file__, "--serve", str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ranks:

        def work() -> torch.Tensor:
            print(file=ranks.stdin, flush=True)
            if ranks.stdout.readline() != "done\n":
                raise RuntimeError("The ranks under torchrun failed.")
            return torch.empty(0)

        try:
            yield work
        finally:
            ranks.communicate()


def rates_of(worker: Worker) -> Rates:
    return measure_rates(STEP, worker.mesh.device)


def link_in(worker: Worker, megabits: int) -> Link:
    return link_of(worker.mesh.sp, megabits)


def compare(megabits: int, repeats: int) -> None:
    import generation  # Workers cannot import `__main__`.

    torch.manual_seed(0)
    parts = {"transformer": WanTransformer3DModel(**STEP.config).eval(), "vae": tiny_models.vae()}
    stock = WanPipeline(**parts, **tiny_models.text_components())
    with tempfile.TemporaryDirectory() as name, ExitStack() as running, quiet_loading():
        stock.save_pretrained(folder := Path(name))
        ours = running.enter_context(wan_sp.WanSPPipeline.from_pretrained(folder, sp_degree=2, devices="cpu"))
        plain = running.enter_context(wan_sp.WanSPPipeline.from_pipe(ours, cfg_parallel=False))
        pool, samples = ours.transformer.handle.pool, []
        pipes = {STOCK: stock, SEQUENCE: plain, POOL: ours}
        works: dict[str, Work] = {name: partial(generate, pipe) for name, pipe in pipes.items()}
        with under_torchrun(folder) as works[TORCHRUN]:
            times = take_turns(
                works, repeats, lambda: samples.append(pool.submit(generation.rates_of).result())
            )
        times.outputs[TORCHRUN] = torch.load(folder / "video.pt")
        with wan_sp.profile(ours) as profile:
            for _ in range(3):
                works[POOL]()
        summary = str(profile)
        link = pool.submit(generation.link_in, megabits).result()[0]

    rates, step = [median_rates(each) for each in zip(*samples, strict=True)], Predictor(STEP).step
    predicted = {
        STOCK: step(rates[:1], link, is_guided=True),
        SEQUENCE: step(rates, link, is_guided=True, speeds=(1, 1)),
        POOL: step(rates, link, is_guided=True, speeds=(1, 1), cfg_parallel=True),
    }
    title = f"A guided generation of {STEPS} steps, {link_name(megabits)}"
    times.report(title, {name: STEPS * each.seconds for name, each in predicted.items()})
    ratios = times.ratios(TORCHRUN, against=POOL)
    print(
        f"\nThe pool takes {statistics.median(ratios):.3f} times as long as torchrun "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )
    print(f"\nThree more of the pool's generations:\n\n{summary}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", type=int, nargs="+", default=[0, 450], help="Mbit/s; 0 is the open link")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--on-link", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(args.serve)
    elif args.on_link is not None:
        compare(args.on_link, args.repeats)
    else:
        for link in args.links:
            run_on_link(
                [sys.executable, __file__, "--on-link", str(link), "--repeats", str(args.repeats)], link
            )
