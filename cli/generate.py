"""Make a video from a prompt, and perhaps from images and videos."""

import argparse
import dataclasses
import secrets
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import wan_sp
from wan_sp.cli import causal
from wan_sp.cli.arguments import add_flags, file_and_strength, number, whole_number
from wan_sp.cli.console import quiet_imports, say, stage
from wan_sp.media.video_write import check_writable, write_video
from wan_sp.models.options import OPTIONS
from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.recording.log import Log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, whole_number(1)
    add("--model", required=True, metavar="DIR_OR_ID", help="a Wan model in the diffusers layout")
    add("--prompt", required=True, metavar="TEXT")
    add("--negative-prompt", default="", metavar="TEXT")
    add("--output", type=Path, default=Path("out.mp4"), metavar="FILE", help="default: %(default)s")
    add(
        "--profile",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="print where the time went, and write a trace for Perfetto (default: beside the output)",
    )

    add = parser.add_argument_group("images and videos, for the models that take them").add_argument
    file: Any = {"type": Path, "metavar": "FILE"}
    add("--image", **file, help="the first frame; for Animate, the character")
    add("--last-image", **file, help="the last frame")
    add("--video", **file, help="the video to rework; for VACE, the control; for Animate, the background")
    add(
        "--strength",
        type=number,
        metavar="X",
        help="video-to-video: how much changes, up to 1 (default: 0.8)",
    )
    add("--mask", **file, help="VACE, Animate: an image or video, white where --video is generated anew")
    add("--reference", **file, action="append", help="VACE: an image of a subject; may be repeated")
    add("--control-scale", type=number, metavar="X", help="VACE: the weight of its inputs (default: 1)")
    add("--pose-video", **file, help="Animate: the skeleton to follow")
    add("--face-video", **file, help="Animate: the face to follow")
    add(
        "--segment-frames",
        type=whole_number(5),
        metavar="F",
        help="Animate: frames made at once (default: 77)",
    )

    add = parser.add_argument_group("the video (default: the model's own size, length and rate)").add_argument
    add("--height", type=positive, metavar="H")
    add("--width", type=positive, metavar="W")
    add(
        "--frames",
        type=positive,
        metavar="F",
        help="one more than a multiple of 4, except for Animate and --causal",
    )
    add("--fps", type=whole_number(1, 1000), metavar="RATE", help="input videos are resampled to it")
    add("--steps", type=positive, metavar="S", help="default: 50, or 20 for Animate")
    add("--guidance", type=number, metavar="SCALE", help="default: 5, or 1 for Animate; 1 turns it off")
    add("--seed", type=whole_number(0), metavar="K", help="default: a random one, which is printed")

    causal.add_arguments(parser)

    add = parser.add_argument_group("single files, which replace parts of --model").add_argument
    add("--transformer", type=Path, metavar="FILE", help="for A14B, the high-noise expert")
    add("--transformer-2", type=Path, metavar="FILE", help="the low-noise expert")
    add("--vae", type=Path, metavar="FILE")
    lora: Any = {"type": file_and_strength, "action": "append", "default": [], "metavar": "FILE[:STRENGTH]"}
    add("--lora", **lora, help="for every expert; may be repeated, as may the next two")
    add("--high-noise-lora", **lora)
    add("--low-noise-lora", **lora)

    add_flags(parser.add_argument_group("the ranks"), OPTIONS.values())


def main(args: argparse.Namespace) -> None:
    check_writable(args.output)
    trace = args.output.with_suffix(".trace.json") if args.profile is True else args.profile
    if trace:
        check_writable(trace, "trace", "a JSON", ".json")

    with quiet_imports():
        import torch
        from tqdm import tqdm

        from wan_sp.cli.inputs import read_request
        from wan_sp.models.catalog import ModelDefaults
        from wan_sp.models.oom import memory_advice
        from wan_sp.models.source import given_files
        from wan_sp.pipelines import generate
        from wan_sp.pipelines.options import OPTION_NAMES, Options
        from wan_sp.sp_backend.devices import resolve_devices
        from wan_sp.sp_backend.mesh import check_not_launched

    check_not_launched("wan-sp generate")
    options = Options(**{name: value for name, value in vars(args).items() if name in OPTION_NAMES})
    devices = resolve_devices(args.sp_degree, args.devices)
    options.check_ranks(len(devices))
    dtype = getattr(torch, args.dtype or ("float32" if devices[0].type == "cpu" else "bfloat16"))
    files = given_files(vars(args))
    defaults = ModelDefaults.read(args.model, files)
    loras = [generate.Lora(file, x, expert) for file, x in args.lora for expert in defaults.experts]
    loras += [generate.Lora(file, x, "transformer") for file, x in args.high_noise_lora]
    loras += [generate.Lora(file, x, "transformer_2") for file, x in args.low_noise_lora]
    generate.check_loras(loras, defaults)
    task, frames, request = read_request(args, defaults)
    size = "{width}x{height}".format(**request)
    seed = secrets.randbelow(2**31) if args.seed is None else args.seed
    names = ", ".join(map(str, devices))
    say(f"{size}, {frames} frames, {args.steps} steps, seed {seed}, on {names}")

    folder = generate.download(args.model, files)
    stages = Log()
    with stage("total", stages), memory_advice(args.weight_placement):
        with stage("encode the prompt", stages):
            prompts = causal.prompts(args)
            negative, *texts = generate.encode_prompts(
                folder, [args.negative_prompt, *prompts.values()], devices[0], dtype
            )
            request["prompt_embeds"] = dict(zip(prompts, texts, strict=True)) if args.causal else texts[0]
            request["negative_prompt_embeds"] = negative if args.guidance > 1 else None
        with stage("load the models", stages):
            pipe = generate.load_pipeline(folder, files, task, options, dtype)
        with pipe, wan_sp.profile(pipe) if trace else nullcontext() as profile:
            generate.apply_loras(pipe, loras)
            with nullcontext() if args.causal else stage("denoise", stages):
                video = generate.denoise(
                    pipe.to(devices[0]),
                    **request,
                    num_inference_steps=args.steps,
                    guidance_scale=args.guidance,
                    generator=torch.Generator().manual_seed(seed),
                )
            with stage("make and write" if args.causal else "decode and write", stages):
                write_video(args.output, tqdm(video, total=frames, unit="frame"), args.fps)
    say(f"Wrote {args.output}")
    if profile:
        report = dataclasses.replace(profile.read(), caller=stages, seconds=stages.work["total"].seconds)
        say(f"\n{report}\n")
        try:
            report.write_trace(trace)
        except InputError as error:  # The path was good, so this is no mistake of the user's.
            raise WanSPError(f"The video is whole. {error}") from error
        say(f"Wrote {trace}, which https://ui.perfetto.dev opens")
