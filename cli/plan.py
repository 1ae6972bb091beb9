"""Predict a video's time and memory on some GPUs, and the settings to use. It needs no weights."""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from wan_sp.cli.arguments import add_rank_arguments, number, whole_number
from wan_sp.cli.console import quiet_imports, say
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.text_table import format_table

if TYPE_CHECKING:
    from wan_sp.tools.planner.hardware import Machine
    from wan_sp.tools.planner.planner import Candidate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, whole_number(1)
    add("--model", required=True, help="1.3B, 5B, 14B or A14B, or a folder or hub id as for generate")
    add("--weights", metavar="FORMAT", help="bf16 (the default), fp8, int8, or a GGUF type such as Q4_K")

    add = parser.add_argument_group("the video (default: as for generate)").add_argument
    add("--height", type=positive, metavar="H")
    add("--width", type=positive, metavar="W")
    add("--frames", type=positive, metavar="F")
    add("--steps", type=positive, metavar="S")
    add("--guidance", type=number, metavar="SCALE", help="1 turns it off")

    gpus = parser.add_argument_group("the GPUs (default: this machine's, which are measured)")
    gpus.add_argument(
        "--cards", metavar="LIST", help="such as 8x4090, 2xH100,A100, or 4x165/24/1008 (TFLOP/s, GiB, GB/s)"
    )
    gpus.add_argument("--link", type=number, metavar="GB/S", help="what each GPU really sends to the others")
    add_rank_arguments(gpus)


def main(args: argparse.Namespace) -> None:
    if args.cards is not None and (args.sp_degree or args.devices):
        raise InputError("--sp-degree and --devices choose what to measure; leave them out with --cards.")
    if args.link is not None and args.link < 0.001:
        raise InputError(f"--link {args.link:g} is too slow to be a link; give its GB/s, such as 12.")

    with quiet_imports():
        import torch

        from wan_sp.sp_backend.devices import resolve_devices
        from wan_sp.tools.planner.hardware import named_machine
        from wan_sp.tools.planner.measuring import measured_machine
        from wan_sp.tools.planner.planner import Planner, choose
        from wan_sp.tools.planner.workload import VideoWorkload

    named = None if args.cards is None else named_machine(args.cards)
    devices = () if named else resolve_devices(args.sp_degree, args.devices)
    dtype = torch.float32 if devices and devices[0].type == "cpu" else torch.bfloat16
    asked = {
        name: getattr(args, name) for name in ("width", "height", "frames", "steps", "guidance", "weights")
    }
    video = VideoWorkload.of(args.model, **asked, dtype=dtype)
    weights = video.forward.weights or str(dtype).removeprefix("torch.")
    say("This is a prediction, from traces of the model: no video is made, and real times will differ.\n")
    say(
        f"Video: {video.width}x{video.height}, {video.frames} frames, {video.steps} "
        f"{'guided' if video.is_guided else 'unguided'} steps of {args.model}, with {weights} weights"
    )
    machine = named or measured_machine(video.forward, devices)
    if args.link is not None:
        machine = replace(machine, link=machine.link._replace(rate=args.link * 1e9), link_source="as given")
    say("\n".join(_describe(machine)))

    candidates = Planner(video).candidates(machine)
    say("\n" + _table(candidates))
    say("\nLoading, the encoders and writing the file come on top.")
    best = choose(candidates)
    speed_up = candidates[0].seconds / best.seconds
    say(f"Predicted best: {_duration(best.seconds)}, {speed_up:.2f}x one GPU, with\n")
    say("  " + ", ".join(f"{name}={value!r}" for name, value in best.options.items()).replace("'", '"'))
    say("  " + " ".join(_flags(best.options)))


def _describe(machine: "Machine") -> Iterator[str]:
    yield f"GPUs: {machine.gpu_source}"
    for (name, rates, memory), count in Counter(gpu[:3] for gpu in machine.gpus).items():
        yield (
            f"  {count} x {name}: {rates.matmul / 1e12:.3g} TFLOP/s in matmul, "
            f"{rates.attention / 1e12:.3g} in attention, {rates.elementwise / 1e9:,.0f} GB/s element-wise, "
            f"{memory / GIB:.1f} GiB to use"
        )
    if len(machine.gpus) > 1:
        yield f"Link: {machine.link.rate / 1e9:.3g} GB/s from each GPU, {machine.link_source}"


def _table(candidates: Sequence["Candidate"]) -> str:
    times = ("Denoise", "Waiting", "Decode", "Speed-up")
    header = ("GPUs", "CFG parallel", "Weights", *times, "GiB denoise", "GiB decode", "")
    rows = [
        (
            str(len(candidate.gpus)),
            "yes" if candidate.cfg_parallel else "no",
            candidate.placement,
            _duration(candidate.denoising.seconds),
            f"{max(0, candidate.denoising.waiting) / candidate.denoising.seconds:.0%}",
            _duration(candidate.decode.seconds),
            f"{candidates[0].seconds / candidate.seconds:.2f}x",
            *(f"{max(part.memory) / GIB:.1f}" for part in (candidate.denoising, candidate.decode)),
            "does not fit" if candidate.lacks else "",
        )
        for candidate in candidates
    ]
    return format_table(header, rows)


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    """Spell the options as flags of `wan-sp generate`."""
    for name, value in options.items():
        if isinstance(value, bool):
            value = "on" if value else "off"
        elif isinstance(value, tuple):
            value = ",".join(f"{speed:g}" for speed in value)
        yield f"--{name.replace('_', '-')} {value}"


def _duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2f} s"
