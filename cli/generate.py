"""Make videos from prompts, and perhaps from images and videos."""

import argparse
import dataclasses
import importlib.util
import os
import secrets
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wan_sp
from wan_sp.cli import causal, outputs
from wan_sp.cli.arguments import add_flags, file_and_strength, number, positive_number, whole_number
from wan_sp.cli.console import quiet_imports, say
from wan_sp.cli.record import write_sidecar
from wan_sp.media.video_write import check_writable
from wan_sp.models.options import OPTIONS
from wan_sp.ops.attention import KERNELS
from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.recording.log import Log

if TYPE_CHECKING:
    from wan_sp.cli.video_maker import VideoMaker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, whole_number(1)
    add("--model", required=True, metavar="DIR_OR_ID", help="a Wan model in the diffusers layout")
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("--prompt", metavar="TEXT")
    either("--prompts", type=Path, metavar="FILE", help="a prompt on each line, all made from one load")
    add(
        "--count",
        type=whole_number(1, outputs.MAX_COUNT),
        metavar="N",
        help="videos for each prompt, on successive seeds",
    )
    add("--negative-prompt", default="", metavar="TEXT")
    add(
        "--output",
        type=Path,
        default=outputs.DEFAULT_FILE,
        metavar="PATH",
        help="an .mp4, or a .png for one frame (default: %(default)s, numbered if that is taken); "
        f"with --prompts or --count, a folder (default: {outputs.DEFAULT_FOLDER})",
    )
    add(
        "--embed-settings",
        action="store_true",
        help="put the prompt and settings into the file itself (default: into NAME.mp4.json beside it)",
    )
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

    add = parser.add_argument_group("sampling").add_argument
    add("--steps", type=positive, metavar="S", help="default: 50, or 20 for Animate")
    add("--guidance", type=number, metavar="SCALE", help="default: 5, or 1 for Animate; 1 turns it off")
    add("--guidance-2", type=number, metavar="SCALE", help="A14B: the low-noise expert's (default: the same)")
    add("--shift", type=positive_number, metavar="X", help="the flow shift (default: the model's)")
    add("--solver", choices=("unipc", "dpm++", "euler"), help="default: the model's")
    add(
        "--text-tokens",
        type=whole_number(1, 4096),
        metavar="N",
        help="the text length that training used (default: 512)",
    )
    add("--seed", type=whole_number(0), metavar="K", help="default: a random one, which is printed")

    causal.add_arguments(parser)

    add = parser.add_argument_group("single files, which replace parts of --model").add_argument
    add("--transformer", type=Path, metavar="FILE", help="for A14B, the high-noise expert")
    add("--transformer-2", type=Path, metavar="FILE", help="the low-noise expert")
    add("--vae", type=Path, metavar="FILE")
    lora: Any = {"type": file_and_strength, "action": "append", "default": [], "metavar": "FILE[:STRENGTH]"}
    add("--lora", **lora, help="for the expert that it names, or both; may be repeated, as may the next two")
    add("--high-noise-lora", **lora)
    add("--low-noise-lora", **lora)

    ranks = parser.add_argument_group("the ranks")
    add_flags(ranks, OPTIONS.values())
    ranks.add_argument(
        "--attention-backend",
        choices=list(KERNELS),
        help="the kernel; native is torch's own (default: the fastest exact one)",
    )


def main(args: argparse.Namespace) -> None:
    prompts = _prompts(args)
    is_folder = outputs.check_output(args, len(prompts) * (args.count or 1))
    suffix = ".png" if outputs.check_picture(args, is_folder) else ".mp4"
    if args.profile is True and not is_folder and args.output is not outputs.DEFAULT_FILE:
        args.profile = outputs.trace_of(args.output)
    if isinstance(args.profile, Path) and not (is_folder and args.profile.parent == args.output):
        _check_trace(args.profile)  # A folder of videos is yet to be made.

    with quiet_imports():
        from wan_sp.cli.sampling import attention_kernel
        from wan_sp.cli.video_maker import VideoMaker
        from wan_sp.sp_backend.mesh import check_not_launched

    check_not_launched("wan-sp generate")
    with attention_kernel(args.attention_backend):
        if is_folder:
            _fill_folder(args, VideoMaker(args), prompts, suffix)
        else:
            _make_one(args, VideoMaker(args), prompts[0])


def _prompts(args: argparse.Namespace) -> list[str]:
    if args.prompts is None:
        return [args.prompt]
    if not importlib.util.find_spec("ftfy"):  # ComfyUI's Python may lack it.
        raise InputError("--prompts needs the package ftfy; install it with `python -m pip install ftfy`.")
    from wan_sp.cli.prompt_file import read_prompts

    return read_prompts(args.prompts)


def _make_one(args: argparse.Namespace, maker: "VideoMaker", prompt: str) -> None:
    seed = secrets.randbelow(2**31) if args.seed is None else args.seed
    say(maker.describe(range(seed, seed + 1)))
    video, is_named = maker.video(args.output, prompt, seed), args.output is not outputs.DEFAULT_FILE
    with maker.load([video]) as pipe, wan_sp.profile(pipe) if args.profile else nullcontext() as profile:
        file = outputs.write_single(video.file, partial(maker.make, pipe, video), replace=is_named)
    say(f"Wrote {file}")
    if sidecar := video.sidecar():
        write_sidecar(file, sidecar)
    if profile:
        _report(profile, maker.stages, outputs.trace_of(file) if args.profile is True else args.profile)


def _fill_folder(args: argparse.Namespace, maker: "VideoMaker", prompts: list[str], suffix: str) -> None:
    from wan_sp.cli import batch

    folder, count = args.output, args.count or 1
    if not os.path.lexists(folder):  # So that a wrong path shows before a model is fetched.
        batch.make_folder(folder)
    first = batch.first_seed(folder, count) if args.seed is None else args.seed
    seeds, total = range(first, first + count), len(prompts) * count
    wanted = [
        maker.video(folder / batch.file_name(line, seed, suffix), prompt, seed, first)
        for line, prompt in enumerate(prompts, 1)
        for seed in seeds
    ]
    videos = batch.unfinished(folder, wanted)
    if not videos:
        say(f"All {total} videos are in {folder} already. For more, raise --count or change --seed.")
        return
    batch.make_folder(folder)
    if isinstance(args.profile, Path):
        _check_trace(args.profile)
    say(maker.describe(seeds))
    if len(videos) < total:
        say(f"Skipping the {total - len(videos)} of {total} videos that are in {folder} already.")
    with maker.load(videos) as pipe, wan_sp.profile(pipe) if args.profile else nullcontext() as profile:
        failed = maker.make_each(pipe, videos)
    if profile:
        default = outputs.trace_of(outputs.free_name(folder / "run"))
        _report(profile, maker.stages, default if args.profile is True else args.profile)
    if failed:
        raise WanSPError(
            f"{len(failed)} of {len(videos)} videos failed, the first of them {failed[0].file.name}; "
            "run the same command again to make only those."
        )


def _check_trace(trace: Path) -> None:
    check_writable(trace, "trace", "a JSON", ".json")


def _report(profile: Any, stages: Log, trace: Path) -> None:
    """Print where the time went, and write the trace."""
    report = dataclasses.replace(profile.read(), caller=stages, seconds=stages.work["total"].seconds)
    say(f"\n{report}\n")
    try:
        report.write_trace(trace)
    except InputError as error:  # The path was good, so this is no mistake of the user's.
        raise WanSPError(f"The video is whole. {error}") from error
    say(f"Wrote {trace}, which https://ui.perfetto.dev opens")
