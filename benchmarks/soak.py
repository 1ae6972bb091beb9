"""Generations of mixed sizes on two workers, with seeded faults. It fails on a wrong video or a leak."""

import gc
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import psutil
import torch
from driver import main
from small_model import pipeline

from testbed import faults, files
from wan_sp import WanSPError, WanSPPipeline
from wan_sp.sp_backend.pool.future import polling
from wan_sp.tools import tiny_models
from wan_sp.tools.measure.runner import FP32_TOLERANCE
from wan_sp.tools.measure.table import markdown

TIMEOUT = 5
FAULTS = {
    # How often in a hundred, and words that its error must hold. None means the right video.
    "none": (62, None),
    "kill between generations": (4, None),
    "kill": (6, "rank {rank} was killed by SIGKILL"),
    "kill between steps": (2, "rank {rank} was killed by SIGKILL"),
    "stop": (2, "rank {rank} is stopped"),
    "stray": (2, "No rank has made progress"),
    "raise": (3, "rank {rank} raised ValueError"),
    "exhaust": (3, "Rank {rank} ran out of GPU memory"),
    "cancel": (10, "cancelled"),
    "callback": (6, "callback"),
}


def attempt(
    pipe: Any, fault: str, rank: int, place: str, request: dict[str, Any], mark: Path
) -> torch.Tensor:
    pool = pipe.vae.handle.pool

    def on_step_end(*_: object) -> dict[str, Any]:
        mark.touch()
        if fault == "callback":
            raise WanSPError("The callback raised.")
        os.kill(pool.pids[rank], signal.SIGKILL)
        return {}

    def check() -> None:
        if fault == "cancel" and mark.exists():
            raise WanSPError("It was cancelled.")

    pool.submit(faults.count_attentions, local=True).result()  # Any fresh workers are up after this.
    if fault in ("callback", "kill between steps"):
        request = {**request, "callback_on_step_end": on_step_end}
    elif fault == "kill between generations":
        os.kill(pool.pids[rank], signal.SIGKILL)
    elif fault != "none":
        order = ("dawdle" if fault == "cancel" else fault, rank, place, mark)
        pool.submit(faults.plant, order, local=True).result()
    with polling(check):
        return pipe(**request).frames


def holdings(pool: Any) -> dict[str, float]:
    gc.collect()
    own = psutil.Process()
    workers = [psutil.Process(pid) for pid in pool.pids]
    return {
        "Caller's memory, MiB": own.memory_info().rss / 2**20,
        "Largest worker's memory, MiB": max(each.memory_info().rss for each in workers) / 2**20,
        "File descriptors, all processes": sum(each.num_fds() for each in (own, *workers)),
        "Caller's threads": own.num_threads(),
        "Child processes": len(own.children(recursive=True)),
        "Temporary files": len(list(pool.scratch.iterdir())),
    }


def request_for(size: dict[str, int]) -> dict[str, Any]:
    options = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(7), "output_type": "pt"}
    return {"prompt": "a heron takes off", **size, **options}


def run(generations: int, seed: int, folder: Path) -> None:
    torch.manual_seed(0)
    stock = pipeline(tiny_models.transformer())
    stock.save_pretrained(folder / "model")
    lora, added = files.distillation_lora(stock.transformer)
    stock.transformer = files.changed(stock.transformer, (1.0, added))
    pipe = WanSPPipeline.from_pretrained(folder / "model", sp_degree=2, devices="cpu", cfg_parallel=False)
    pipe.load_lora_weights(lora)
    for each in (stock, pipe):
        each.set_progress_bar_config(disable=True)

    dice, mark = random.Random(seed), folder / "mark"
    # Stock goes first, or the kernels that it keeps for each new size would count as our growth.
    sizes = [{name: 16 * dice.randint(1, 6) for name in ("height", "width")} for _ in range(generations)]
    sizes = [size | {"num_frames": dice.choice([1, 5, 9, 13])} for size in sizes]
    videos = [stock(**request_for(size)).frames for size in sizes]
    counts, delays, held, worst = Counter[str](), defaultdict(list), [], 0.0
    for index, (size, expected) in enumerate(zip(sizes, videos, strict=True)):
        (fault,) = dice.choices(list(FAULTS), [weight for weight, _ in FAULTS.values()])
        rank, place = dice.randrange(2), dice.choice(list(faults.LAYERS))
        words = FAULTS[fault][1]
        try:
            ours = attempt(pipe, fault, rank, place, request_for(size), mark)
        except WanSPError as error:
            if words is None or words.format(rank=rank) not in str(error):
                raise
            delays[fault].append(time.time() - mark.stat().st_mtime)
        else:
            worst = max(worst, difference := float((ours - expected).abs().max()))
            if words or not difference <= FP32_TOLERANCE:
                sys.exit(f"Generation {index}, with {fault!r}, gave a video that differs by {difference}.")
            held.append(holdings(pipe.vae.handle.pool))
        mark.unlink(missing_ok=True)
        counts[fault] += 1

    print(f"{generations} generations, seed {seed}. The largest difference from stock was {worst:.0e}.\n")
    waits = {fault: ("named error", f"{max(seconds):.1f} s") for fault, seconds in delays.items()}
    rows = [[fault, counts[fault], *waits.get(fault, ["right video"])] for fault in FAULTS]
    print(markdown(["Fault", "Times", "Outcome", "Longest wait for the error"], rows), end="\n\n")
    quarter, grown, rows = max(1, len(held) // 4), [], []
    for name in held[0]:
        early, late = (statistics.median(x[name] for x in part) for part in (held[:quarter], held[-quarter:]))
        rows.append([name, f"{early:.0f}", f"{late:.0f}"])
        grown += [name] * (late > early * (1.1 if "memory" in name else 1))
    print(markdown(["Median after the videos of the", "first quarter", "last quarter"], rows))
    if grown:
        sys.exit(f"These grew: {grown}")


def soak(generations: int = 200, seed: int = 0) -> None:
    """Run the generations, and print what became of each kind of fault."""
    os.environ["WAN_SP_TIMEOUT"] = str(TIMEOUT)
    with tempfile.TemporaryDirectory() as folder:
        run(generations, seed, Path(folder))


if __name__ == "__main__":
    main(soak)
