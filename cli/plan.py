"""Predict a video's time and memory on some GPUs, and the settings to use. It needs no weights."""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from wan_sp.cli.arguments import add_flags, add_rank_arguments, number, whole_number
from wan_sp.cli.console import quiet_imports, say
from wan_sp.models.options import FP8_EXCHANGE, FP8_MATMUL
from wan_sp.ops.attention import NATIVE, SAGE
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.text_table import format_table

if TYPE_CHECKING:
    from wan_sp.tools.planner.hardware import Machine
    from wan_sp.tools.planner.planner import Candidate, Stock
    from wan_sp.tools.planner.workload import ForwardWorkload
    from wan_sp.weights.division import Division

_SWITCHES = (FP8_MATMUL.name, FP8_EXCHANGE.name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, whole_number(1)
    add("--model", required=True, help="1.3B, 5B, 14B or A14B, or a folder or hub id as for generate")
    add("--weights", metavar="FORMAT", help="bf16 (the default), fp8, int8, or a GGUF type such as Q4_K")
    add("--comfyui", action="store_true", help="predict our ComfyUI node, not scripts and generate")
    kernels = NATIVE.name, SAGE.name  # The planner knows the rates of these.
    add("--attention-backend", choices=kernels, default=NATIVE.name, help=f"{SAGE.name} is {SAGE.title} 2")
    ranks: dict[str, Any] = {"type": whole_number(1, 4096), "action": "append", "default": []}
    add("--lora-rank", **ranks, metavar="R", help="a LoRA of this rank on every expert; may be repeated")
    add_flags(parser, (FP8_MATMUL, FP8_EXCHANGE))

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
    gpus.add_argument(
        "--slots", metavar="LIST", help="their widths, such as x16,x4, or one for all of --cards"
    )
    gpus.add_argument(
        "--pcie", metavar="LIST", help="their slots' generation, 3, 4 or 5: for all, or for each"
    )
    gpus.add_argument("--link", type=number, metavar="GB/S", help="what each GPU really sends to the others")
    add_rank_arguments(gpus)


def main(args: argparse.Namespace) -> None:
    if args.cards is not None and (args.sp_degree or args.devices):
        raise InputError("--sp-degree and --devices choose what to measure; leave them out with --cards.")
    slots = {name: value for name in ("slots", "pcie") if (value := getattr(args, name)) is not None}
    if slots and args.cards is None:
        raise InputError("--slots and --pcie describe named GPUs; add --cards, or leave them out to measure.")
    if args.link is not None and args.link < 0.001:
        raise InputError(f"--link {args.link:g} is too slow to be a link; give its GB/s, such as 12.")

    with quiet_imports():
        import torch

        from wan_sp.sp_backend.devices import resolve_devices
        from wan_sp.tools.comfyui import find_comfyui, start_comfyui
        from wan_sp.tools.planner.advice import advice
        from wan_sp.tools.planner.hardware import named_machine
        from wan_sp.tools.planner.measuring import measured_machine
        from wan_sp.tools.planner.planner import Planner, check_kernels, choose
        from wan_sp.tools.planner.workload import VideoWorkload

    named = None if args.cards is None else named_machine(args.cards, **slots)
    devices = () if named else resolve_devices(args.sp_degree, args.devices)
    dtype = torch.float32 if devices and devices[0].type == "cpu" else torch.bfloat16
    names = ("width", "height", "frames", "steps", "guidance", "weights", "fp8_matmul", "fp8_exchange")
    video = VideoWorkload.of(
        args.model,
        **{name: getattr(args, name) for name in names},
        dtype=dtype,
        is_sage=args.attention_backend == SAGE.name,
        lora_rank=sum(args.lora_rank),
        in_comfyui=args.comfyui,
    )
    if named:
        check_kernels(video.forward, named)
    weights = video.forward.weights or str(dtype).removeprefix("torch.")
    say("This is a prediction, from traces of the model: no video is made, and real times will differ.\n")
    say(
        f"Video: {video.width}x{video.height}, {video.frames} frames, {video.steps} "
        f"{'guided' if video.is_guided else 'unguided'} steps of {args.model}, with {weights} weights"
    )
    say(f"Run: {', '.join(_how(video.forward))}")
    machine = named or measured_machine(video.forward, devices)
    if args.link is not None:
        machine = replace(machine, link=machine.link._replace(rate=args.link * 1e9), link_source="as given")
    check_kernels(video.forward, machine)
    say("\n".join(_describe(machine, video.forward)))

    with quiet_imports():
        has_comfyui = start_comfyui(find_comfyui(None), torch.device("cpu")) is None
    planner = Planner(replace(video, forward=replace(video.forward, has_comfyui=has_comfyui)))
    candidates = planner.candidates(machine)
    stock = planner.stock(candidates[0].gpus[0])
    say(f"Stock ComfyUI on one {candidates[0].gpus[0].name}: {', '.join(_describe_stock(stock))}")
    if not planner.baseline.tracer.forward.traces_comfyui:
        remedy = "" if has_comfyui else " To trace ComfyUI's own, run this in its folder, with its Python."
        say(f"The lean block of scripts stands in for ComfyUI's block.{remedy}")
    say("\n" + _table(candidates, stock))
    say("\nA prompt is one with a new seed, up to the saved file. The first also reads the files and a text.")
    best = choose(candidates)
    for line in advice(planner, machine, candidates, stock.seconds):
        say(line)
    say(
        f"Predicted best: {_duration(best.seconds)}, {candidates[0].seconds / best.seconds:.2f}x one GPU "
        f"and {stock.seconds / best.seconds:.2f}x stock ComfyUI, with\n"
    )
    say("\n".join(f"  {line}" for line in _settings(best, video.forward)))


def _how(forward: "ForwardWorkload") -> Iterator[str]:
    yield "in ComfyUI with Use All GPUs" if forward.in_comfyui else "in a script or by generate"
    yield (SAGE if forward.is_sage else NATIVE).title
    yield from (name.replace("_", " ") for name in _SWITCHES if getattr(forward, name))
    if forward.lora_rank:
        yield f"LoRAs of rank {forward.lora_rank} in all"


def _describe(machine: "Machine", forward: "ForwardWorkload") -> Iterator[str]:
    yield f"GPUs: {machine.gpu_source}"
    for (name, rates, memory), count in Counter(gpu[:3] for gpu in machine.gpus).items():
        matmul = rates.fp8_matmul if forward.fp8_matmul else rates.matmul
        attention = rates.sage if forward.is_sage else rates.attention
        yield (
            f"  {count} x {name}: {_figure(matmul / 1e12)} TFLOP/s in matmul, "
            f"{_figure(attention / 1e12)} in attention, {rates.elementwise / 1e9:,.0f} GB/s element-wise, "
            f"{rates.from_host / 1e9:.3g} from host memory, {memory / GIB:.1f} GiB to use"
        )
    if len(machine.gpus) > 1:
        yield f"Link: {machine.link.rate / 1e9:.3g} GB/s from each GPU, {machine.link_source}"


def _describe_stock(stock: "Stock") -> Iterator[str]:
    yield f"{_duration(stock.denoising.seconds)} to denoise"
    yield f"{_duration(stock.decode)} to decode"
    yield f"{_duration(stock.save)} to save"
    yield f"{_duration(stock.seconds)} for a prompt"
    yield f"{_duration(stock.seconds + stock.loading)} for the first"
    if stock.denoising.streamed:
        yield f"{stock.denoising.streamed:.0%} of the weights streamed"
    if stock.denoising.is_cold:
        yield "cold experts"


def _table(candidates: Sequence["Candidate"], stock: "Stock") -> str:
    times = ("Denoise", "Waiting", "Decode", "Prompt", "First", "Speed-up", "Over stock")
    header = ("GPUs", "CFG parallel", "Weights", *times, "GiB denoise", "GiB decode", "")
    rows = [
        (
            str(len(candidate.gpus)),
            "yes" if candidate.cfg_parallel else "no",
            _in_short(candidate.division),
            _duration(candidate.denoising.seconds),
            f"{max(0, candidate.denoising.waiting) / candidate.denoising.seconds:.0%}",
            *map(
                _duration,
                (candidate.decode.seconds, candidate.seconds, candidate.seconds + candidate.loading),
            ),
            *(f"{alone.seconds / candidate.seconds:.2f}x" for alone in (candidates[0], stock)),
            *(f"{max(part.memory) / GIB:.1f}" for part in (candidate.denoising, candidate.decode)),
            "does not fit" if candidate.lacks else "cold experts" if candidate.is_cold else "",
        )
        for candidate in candidates
    ]
    return format_table(header, rows)


def _in_short(division: "Division") -> str:
    return division.placement + f" {len(division.streamed)}/{division.blocks}" * bool(division.streamed)


def _settings(best: "Candidate", forward: "ForwardWorkload") -> Iterator[str]:
    """Spell the settings as a node's inputs, or as keywords and as flags of `wan-sp generate`."""
    options, switches = best.options, [name for name in _SWITCHES if getattr(forward, name)]
    if forward.in_comfyui:
        del options["vae_split"]
        options |= dict.fromkeys(switches, True) | (
            {"attention_backend": SAGE.name} if forward.is_sage else {}
        )
        yield "Wan SP Settings: " + ", ".join(f"{name} {value}" for name, value in _in_words(options))
        return
    if forward.is_sage:
        yield f'transformer.set_attention_backend("{SAGE.name}") on each expert, and'
    keywords = options | dict.fromkeys(switches, True)
    yield ", ".join(f"{name}={value!r}" for name, value in keywords.items()).replace("'", '"')
    flags = [*(f"--{name} {value}" for name, value in _in_words(options)), *(f"--{x}" for x in switches)]
    yield " ".join(flags + [f"--attention-backend {SAGE.name}"] * forward.is_sage).replace("_", "-")


def _in_words(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in options.items():
        if isinstance(value, bool):
            value = "on" if value else "off"
        elif isinstance(value, tuple):
            value = ",".join(f"{speed:g}" for speed in value)
        yield name, str(value)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2f} s"
