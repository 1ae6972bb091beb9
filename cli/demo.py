"""Make a clip with a toy Wan on two ranks, check it against stock, and time them. It needs no download."""

import argparse
import re
import time
from pathlib import Path
from typing import Any

from wan_sp.cli import outputs
from wan_sp.cli.arguments import whole_number
from wan_sp.cli.console import quiet_imports, say
from wan_sp.cli.record import write_sidecar
from wan_sp.media.video_write import check_writable, write_video
from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.tempdir import ScratchDir

_DEFAULT_FILE = Path("wan-sp-demo.mp4")
_TOLERANCE = 1e-4
_PROMPTS = "a red|green|blue|yellow ball|square moves left|right|up|down"
_CLIP = {"height": 64, "width": 64, "num_frames": 17, "num_inference_steps": 20, "guidance_scale": 2.0}
_ZOOM, _FPS = 4, 8
_RECORD = dict(zip(("height", "width", "frames", "steps", "guidance"), _CLIP.values(), strict=True))

_TRANSFORMER = {"num_attention_heads": 12, "attention_head_dim": 32, "ffn_dim": 1536}
_REQUEST = {"prompt": "a heron takes off", "height": 384, "width": 640, "num_frames": 13}
_STEPS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", default="a red ball moves right", metavar="TEXT", help=_PROMPTS)
    add("--seed", type=whole_number(0), default=0, metavar="K", help="default: %(default)s")
    add("--devices", default="cpu", metavar="LIST", help="the two ranks' devices (default: %(default)s)")
    add(
        "--output",
        type=Path,
        default=_DEFAULT_FILE,
        metavar="FILE",
        help="default: %(default)s, numbered if that is taken",
    )


def main(args: argparse.Namespace) -> None:
    is_named = args.output is not _DEFAULT_FILE
    check_writable(file := args.output if is_named else outputs.free_name(args.output))
    outputs.check_sidecar(file)
    prompt = " ".join(args.prompt.lower().rstrip(". ").split())
    if not re.fullmatch(" ".join(f"({words})" for words in _PROMPTS.split()), prompt):
        raise InputError(f"The toy does not understand {args.prompt!r}; write a prompt like: {_PROMPTS}.")

    with quiet_imports():
        import torch
        from diffusers import WanPipeline

        from wan_sp.pipelines.generate import as_pixels, quiet_loading
        from wan_sp.pipelines.wan import WanSPPipeline
        from wan_sp.sp_backend.devices import resolve_devices
        from wan_sp.tools import tiny_models

    def clip(pipe: Any) -> torch.Tensor:
        pipe.set_progress_bar_config(disable=True)
        seeded = torch.Generator().manual_seed(args.seed)
        return pipe.to(devices[0])(prompt, **_CLIP, generator=seeded, output_type="pt").frames[0].cpu()

    devices = resolve_devices(2, args.devices)
    say(f"This is a toy: a miniature Wan that only knows moving shapes. It draws {prompt!r}.")
    torch.backends.cudnn.allow_tf32 = False  # TF32 would round more than we may differ.
    with (
        quiet_loading(),
        ScratchDir.temporary() as folder,
        WanSPPipeline.from_pretrained(tiny_models.TOY, devices=devices) as toy,
    ):
        video = clip(toy)
        _compare(video, clip(WanPipeline.from_pretrained(tiny_models.TOY)))
        frames = as_pixels(video).repeat(_ZOOM, 1).repeat(_ZOOM, 2)
        file = outputs.write_single(args.output, lambda x: write_video(x, frames, _FPS), replace=is_named)
        write_sidecar(file, {"prompt": prompt, "seed": args.seed, "model": {"name": "toy"}, **_RECORD})
        say(f"Wrote {file}")

        say("\nThe toy is too small to time, so a larger model with random weights is timed in its place.")
        torch.manual_seed(0)
        models = {"transformer": tiny_models.transformer(**_TRANSFORMER), "vae": tiny_models.vae()}
        stock = WanPipeline(**models, **tiny_models.text_components())
        stock.save_pretrained(folder)
        with WanSPPipeline.from_pretrained(folder, devices=devices) as ours:
            torch.set_num_threads(max(1, torch.get_num_threads() // 2))  # What each rank has.
            two, two_seconds = _time(ours.to(devices[0]), f"Two ranks ({devices[0]}, {devices[1]})")
    one, one_seconds = _time(stock.to(devices[0]), f"One rank ({devices[0]}), stock diffusers")
    _compare(two, one)
    say(f"Speed-up: {one_seconds / two_seconds:.2f}x, with {torch.get_num_threads()} CPU thread(s) a rank")


def _compare(ours: Any, stock: Any) -> None:
    difference = (ours - stock).abs().max().item()
    say(f"Largest difference from stock diffusers: {difference:.1e} (pixels run from 0 to 1)")
    if not difference <= _TOLERANCE:
        raise WanSPError(f"The two clips differ by more than {_TOLERANCE}; please report this as a bug.")


def _time(pipe: Any, label: str) -> tuple[Any, float]:
    """Generate a clip, and return it with the seconds that its denoising took.

    The decode is left out of the speed-up, which it would flatter: stock runs a VAE this narrow on
    a slow CPU kernel that we avoid.
    """
    import torch

    def note_time(*_: object) -> dict[str, Any]:
        times.append(time.perf_counter())
        return {}

    pipe.set_progress_bar_config(disable=True)
    pipe(**{**_REQUEST, "num_frames": 1}, num_inference_steps=1, output_type="latent")  # Warm up.
    pipe.set_progress_bar_config(leave=False)
    times, generator = [time.perf_counter()], torch.Generator().manual_seed(0)
    output = pipe(
        **_REQUEST,
        num_inference_steps=_STEPS,
        generator=generator,
        output_type="pt",
        callback_on_step_end=note_time,
    )
    say(f"{label}: {_STEPS} steps in {times[-1] - times[0]:.1f} s")
    return output.frames[0].cpu(), times[-1] - times[0]
