"""What the plan predicts for GPUs. Nothing here is measured."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import results
from driver import main

from wan_sp.sp_backend.devices import CPU
from wan_sp.tools.comfyui import find_comfyui, start_comfyui
from wan_sp.tools.measure.table import markdown
from wan_sp.tools.planner.hardware import Link, Machine, Rates, named_machine
from wan_sp.tools.planner.planner import Planner, choose
from wan_sp.tools.planner.predictor import group_rates
from wan_sp.tools.planner.workload import VideoWorkload

SLOTS = ("x16", "x16,x8", "x16,x4")
MACHINES = [named_machine("2x4090", slots) for slots in SLOTS]


def step_rows(planner: Planner, title: str, in_parts: bool) -> Iterator[list[str]]:
    rates, blocks = MACHINES[0].gpus[0].rates, len(planner.tracer.blocks)
    stock = rates.seconds(planner.baseline.tracer.trace().work)
    steps = [planner.predictor.step([rates] * 2, machine.link) for machine in MACHINES]
    yield [title, f"{stock:.1f} s", *(f"{stock / step.seconds:.2f}x" for step in steps)]
    if in_parts:
        cells = (parts_of_block(planner, rates, machine.link, blocks) for machine in MACHINES)
        yield ["ms in a block", f"{stock / blocks * 1e3:.0f}", *cells]


def parts_of_block(planner: Planner, rates: Rates, link: Link, blocks: int) -> str:
    trace = planner.tracer.trace((1.0, 1.0), 0, group_rates([rates] * 2, link))
    seconds = {kind: amount / getattr(rates, kind) for kind, amount in trace.work.items()}
    seconds["waiting"] = planner.predictor.step([rates] * 2, link).waiting
    times = (f"{kind} {x / blocks * 1e3:.1f}" for kind, x in seconds.items() if x / blocks > 1e-4)
    return f"{', '.join(times)}; {trace.sent / blocks / 1e6:.0f} MB sent"


def video_row(planner: Planner, title: str) -> list[str]:
    stock = planner.stock(MACHINES[0].gpus[0]).seconds
    pairs = (planner.candidates(machine)[1] for machine in MACHINES)
    return [title, f"{stock:.0f} s", *(f"{stock / each.seconds:.2f}x, {each.division}" for each in pairs)]


def desktop(comfyui: str = "", parts: bool = False) -> None:
    """Two RTX 4090s in a desktop against one in stock ComfyUI, by the speed of their link.

    The video is 2.2 14B at 832x480x81, unguided, with fp8 weights, fp8 matmul and SageAttention on both
    sides. The first rows are one step with resident weights. The last are a whole prompt of four steps with a
    new seed and a LoRA, on cards that cannot hold both experts. --comfyui names the folder of the ComfyUI to
    trace, and --parts also shows where a block's time goes.
    """
    if obstacle := start_comfyui(find_comfyui(Path(comfyui) if comfyui else None), CPU):
        print(f"The lean block stands in for ComfyUI's: {obstacle}.\n")
    video = {"width": 832, "height": 480, "steps": 4, "guidance": 1, "weights": "fp8"}
    video |= {"fp8_matmul": True, "is_sage": True, "has_comfyui": not obstacle}
    nodes, script, with_lora = (
        Planner(VideoWorkload.of("A14B", **video, in_comfyui=in_comfyui, lora_rank=rank))
        for in_comfyui, rank in ((True, 64), (False, 0), (False, 64))
    )
    rows = [
        *step_rows(nodes, "ComfyUI, a step", parts),  # It merges a LoRA, so its step is the same without one.
        *step_rows(script, "A script, a step", parts),
        *step_rows(with_lora, "The same with a LoRA of rank 64", parts),
        video_row(nodes, "ComfyUI, the prompt"),
        video_row(with_lora, "A script, the prompt"),
    ]
    links = (f"{each.link.rate / 1e9:.0f} GB/s: {x}" for each, x in zip(MACHINES, SLOTS, strict=True))
    print(markdown(["Predicted", "One card, stock", *links], rows))


class Published(NamedTuple):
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
    Published(
        "Wan2.1", "14B 720p", VideoWorkload.of("14B"), "H100", 1838, {2: 1.94, 4: 3.70, 8: 6.38}, "shard"
    ),
    Published("Wan2.1", "1.3B 480p", VideoWorkload.of("1.3B"), "4090", 261, {2: 1.39, 4: 2.16, 8: 2.33}),
    Published(
        "Wan2.2", "A14B 720p", VideoWorkload.of("A14B", steps=40), "H100", 1042, {4: 3.61, 8: 6.72}, "shard"
    ),
    Published("Wan2.2", "5B 720p", VideoWorkload.of("5B"), "4090", 535, {4: 2.31, 8: 3.40}),
    Published("LightX2V", "I2V 14B 480p, a step", I2V, "H100", 5.18, {8: 6.9}, is_one_step=True),
    Published("LightX2V", "I2V 14B 480p, a step", I2V, "4090D", 20.26, {8: 4.3}, "offload", is_one_step=True),
    Published("raylight", "14B fp8 480x480x33, a step", SMALL, "2000Ada", 9.23, {2: 1.78}, is_one_step=True),
]


def ours(planner: Planner, machine: Machine, case: Published) -> dict[int, float]:
    """Return the speed-up of the way that the plan chooses at each degree."""
    alone, *candidates = planner.candidates(machine)
    chosen = {
        n: choose([candidate for candidate in candidates if len(candidate.gpus) == n]) for n in case.speed_ups
    }
    if case.is_one_step:
        return {n: alone.denoising.seconds / candidate.denoising.seconds for n, candidate in chosen.items()}
    return {n: alone.seconds / candidate.seconds for n, candidate in chosen.items()}


def published_rows(case: Published, saves: bool) -> Iterator[list[str]]:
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


def published(save: bool = False) -> None:
    """The plan beside the GPU figures that other projects have published for Wan.

    "Their method" is plain Ulysses: no exchange is hidden, there is no CFG parallel, and one GPU decodes. It
    shows how far off the model is. Nothing in the model was fitted to these figures. The last column allows
    for boards on which the GPUs do not each get their slot's speed. --save keeps the speed-ups for the plot.
    """
    header = ["Source and case", "GPU", "GPUs", "Published", "Their method, predicted", "Off by"]
    header += ["wan-sp, predicted", "At a quarter of the link"]
    print(markdown(header, (row for case in CASES for row in published_rows(case, save))))


def plot() -> None:
    """Draw docs/performance.png from results.json. It needs matplotlib."""
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 3.8), layout="constrained")
    links, cases = (results.load()[name] for name in ("transformer", "eight GPUs"))
    for variant in ("wan-sp", "diffusers"):
        left.plot(list(links), [speed_ups[variant] for speed_ups in links.values()], "o-", label=variant)
    left.set(title="Measured: one forward on two CPU ranks", xlabel="Link", ylim=(0, 2.2))
    left.set_ylabel("Speed-up over stock on one thread")
    for variant, mark in {"Published": "o", "Their method, predicted": "x", "wan-sp, predicted": "+"}.items():
        right.plot([x[variant] for x in cases.values()], list(cases), mark, markersize=9, label=variant)
    right.set(title="Published by others, and predicted: eight GPUs", xlabel="Speed-up", xlim=(0, 8.3))
    for each in (left, right):
        each.legend(loc="lower left", fontsize="small")
        each.grid(alpha=0.3)
    figure.savefig(Path(__file__).parents[1] / "docs" / "performance.png", dpi=90)


if __name__ == "__main__":
    main(desktop, published, plot)
