"""Set the plan's predictions beside the GPU figures that other projects have published for Wan.

"Their method" is plain Ulysses: no exchange is hidden, there is no CFG parallel, and one GPU decodes. It
shows how far off the model is. Nothing in the model was fitted to these figures. The last column
allows for boards on which the GPUs do not each get their slot's speed.
"""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import results

from wan_sp.tools.planner.hardware import Machine, named_machine
from wan_sp.tools.planner.planner import Planner, choose
from wan_sp.tools.planner.workload import VideoWorkload


class Case(NamedTuple):
    source: str
    title: str
    video: VideoWorkload
    gpu: str
    seconds: float
    """On one GPU."""
    speed_ups: Mapping[int, float]
    placement: str = "replicate"
    """Our nearest to theirs, where they say."""
    is_one_step: bool = False
    """Else the time is of a whole run, which includes work that the plan leaves out."""


def from_an_image(video: VideoWorkload) -> VideoWorkload:
    config = {**video.forward.config, "in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
    return replace(video, forward=replace(video.forward, config=config))


I2V = from_an_image(VideoWorkload.of("14B", width=832, height=480, steps=1))
SMALL = VideoWorkload.of("14B", width=480, height=480, frames=33, steps=1, guidance=1, weights="fp8")

# From the READMEs of Wan-Video/Wan2.1, Wan-Video/Wan2.2, ModelTC/LightX2V and komikndr/raylight.
# Wan's 1.3B figure on eight GPUs is of ring attention, and LightX2V has kernels of its own.
CASES = [
    Case("Wan2.1", "14B 720p", VideoWorkload.of("14B"), "H100", 1838, {2: 1.94, 4: 3.70, 8: 6.38}, "shard"),
    Case("Wan2.1", "1.3B 480p", VideoWorkload.of("1.3B"), "4090", 261, {2: 1.39, 4: 2.16, 8: 2.33}),
    Case(
        "Wan2.2", "A14B 720p", VideoWorkload.of("A14B", steps=40), "H100", 1042, {4: 3.61, 8: 6.72}, "shard"
    ),
    Case("Wan2.2", "5B 720p", VideoWorkload.of("5B"), "4090", 535, {4: 2.31, 8: 3.40}),
    Case("LightX2V", "I2V 14B 480p, a step", I2V, "H100", 5.18, {8: 6.9}, is_one_step=True),
    Case("LightX2V", "I2V 14B 480p, a step", I2V, "4090D", 20.26, {8: 4.3}, "offload", is_one_step=True),
    Case("raylight", "14B fp8 480x480x33, a step", SMALL, "2000Ada", 9.23, {2: 1.78}, is_one_step=True),
]


def ours(planner: Planner, machine: Machine, case: Case) -> dict[int, float]:
    """The speed-up of the way that the plan chooses at each degree."""
    alone, *candidates = planner.candidates(machine)
    chosen = {
        n: choose([candidate for candidate in candidates if len(candidate.gpus) == n]) for n in case.speed_ups
    }
    if case.is_one_step:
        return {n: alone.denoising.seconds / candidate.denoising.seconds for n, candidate in chosen.items()}
    return {n: alone.seconds / candidate.seconds for n, candidate in chosen.items()}


def rows(case: Case, saves: bool) -> Iterator[list[str]]:
    planner, machine = Planner(case.video), named_machine(f"{max(case.speed_ups)}x{case.gpu}")
    decode = 0 if case.is_one_step else planner.candidates(machine)[0].decode.seconds

    def theirs(degree: int) -> float:
        step = planner.predictor.step(
            [gpu.rates for gpu in machine.gpus[:degree]],
            machine.link,
            is_guided=case.video.is_guided,
            placement=case.placement,
            is_hidden=False,
        )
        return step.seconds * case.video.steps + decode

    alone = theirs(1)
    title = [f"{case.source}: {case.title}", case.gpu]
    digits = 1 if case.is_one_step else 0
    times = [f"{seconds:,.{digits}f} s" for seconds in (case.seconds, alone)]
    yield [*title, "1", *times, f"{alone / case.seconds - 1:+.0%}", "", ""]
    slow = replace(machine, link=machine.link._replace(rate=machine.link.rate / 4))
    on_links = [ours(planner, each, case) for each in (machine, slow)]
    for degree, published in case.speed_ups.items():
        predicted = alone / theirs(degree)
        figures = [f"{published:.2f}x", f"{predicted:.2f}x", f"{predicted / published - 1:+.0%}"]
        yield ["", "", str(degree), *figures, *(f"{each[degree]:.2f}x" for each in on_links)]
        if saves and degree == 8:
            marks = {"Published": published, "Their method, predicted": predicted}
            marks["wan-sp, predicted"] = on_links[0][degree]
            results.save("eight GPUs", f"{case.source}: {case.title.partition(',')[0]}, {case.gpu}", marks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true", help="keep the speed-ups on eight GPUs for plot.py")
    args = parser.parse_args()
    print(
        "| Source and case | GPU | GPUs | Published | Their method, predicted | Off by "
        f"| wan-sp, predicted | At a quarter of the link |\n|{'---|' * 8}"
    )
    for case in CASES:
        for row in rows(case, args.save):
            print(f"| {' | '.join(row)} |", flush=True)
