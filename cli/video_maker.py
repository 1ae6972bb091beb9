"""Make the videos of one `wan-sp generate`, from one load of the models."""

import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import av
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from wan_sp.cli import batch, causal
from wan_sp.cli.console import say, stage
from wan_sp.cli.inputs import read_request
from wan_sp.cli.sampling import check_sampling, read_scheduler
from wan_sp.cli.settings import Settings
from wan_sp.cli.video import Video
from wan_sp.media.images import write_image
from wan_sp.media.video_write import write_video
from wan_sp.models.catalog import ModelDefaults
from wan_sp.models.loading.folders import components_in, read_index
from wan_sp.models.oom import memory_advice
from wan_sp.models.source import given_files
from wan_sp.ops.attention import NATIVE
from wan_sp.pipelines import generate
from wan_sp.pipelines.options import OPTION_NAMES, Options
from wan_sp.sp_backend.devices import resolve_devices
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.recording.log import Log


class VideoMaker:
    """Checks the flags against the model when it is built, and then loads it and makes videos."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._options = Options(**{name: x for name, x in vars(args).items() if name in OPTION_NAMES})
        self._devices = resolve_devices(args.sp_degree, args.devices)
        self._options.check_ranks(len(self._devices))
        args.dtype = args.dtype or ("float32" if self._devices[0].type == "cpu" else "bfloat16")
        self._files = given_files(vars(args))
        defaults, index = ModelDefaults.read(args.model, self._files), read_index(args.model, self._files)
        loras = [
            generate.Lora(f, x, each) for f, x in args.lora for each in generate.experts_for(f, defaults)
        ]
        loras += [generate.Lora(file, x, "transformer") for file, x in args.high_noise_lora]
        loras += [generate.Lora(file, x, "transformer_2") for file, x in args.low_noise_lora]
        generate.check_loras(loras, defaults)
        self._loras = loras
        self._task, args.frames, self._request = read_request(args, defaults)
        args.height, args.width = self._request["height"], self._request["width"]
        check_sampling(args, defaults, index.get("boundary_ratio"))
        self._scheduler = read_scheduler(args)
        self._components = components_in(index)
        self.stages = Log()
        self._texts: dict[str, Tensor] = {}

    @cached_property
    def _folder(self) -> str:
        """The model's folder. A hub id is fetched once, so that the recorded revision is the one run."""
        return generate.download(self._args.model, self._files)

    @cached_property
    def _settings(self) -> Settings:
        return Settings(self._args, self._folder, self._files, self._components)

    def video(self, file: Path, prompt: str, seed: int, first_seed: int | None = None) -> Video:
        """Return a video of this run, yet to be made. The first call fetches the model."""
        return Video(file, prompt, seed, self._settings, self._args.embed_settings, first_seed)

    def describe(self, seeds: range) -> str:
        args, devices = self._args, ", ".join(map(str, self._devices))
        which = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
        return f"{args.width}x{args.height}, {args.frames} frames, {args.steps} steps, {which}, on {devices}"

    @contextmanager
    def load(self, videos: Sequence[Video]) -> Iterator[Any]:
        """Encode all the videos' prompts, and then yield the loaded pipeline."""
        args, folder, dtype = self._args, self._folder, getattr(torch, self._args.dtype)
        with stage("total", self.stages), memory_advice(args.weight_placement):
            with stage("encode the prompt", self.stages):
                own = [video.prompt for video in videos]
                prompts = dict.fromkeys([args.negative_prompt, *own, *causal.later_prompts(args).values()])
                texts = generate.encode_prompts(
                    folder, prompts, self._devices[0], dtype, args.text_tokens, warn=True
                )
                self._texts = dict(zip(prompts, map(_without_padding, texts), strict=True))
            with stage("load the models", self.stages):
                pipe = generate.load_pipeline(folder, self._files, self._task, self._options, dtype)
            with pipe:
                if self._scheduler is not None:
                    pipe.scheduler = self._scheduler
                generate.apply_loras(pipe, self._loras)
                if (
                    args.attention_backend == NATIVE.name
                ):  # As the active backend, it would read as no choice.
                    for name in {"transformer", "transformer_2"}.intersection(self._components):
                        getattr(pipe, name).set_attention_backend(NATIVE.name)
                yield pipe.to(self._devices[0])

    def make(self, pipe: Any, video: Video, file: Path) -> None:
        """Make one video and write it to `file`."""
        args = self._args
        with memory_advice(args.weight_placement):
            with nullcontext() if args.causal else stage("denoise", self.stages):
                frames = generate.denoise(pipe, **self._arguments(video))
            comment = video.comment()  # Not before, since it may wait for the weights to be hashed.
            with stage("make and write" if args.causal else "decode and write", self.stages):
                if file.suffix.lower() == ".png":
                    (pixels,) = frames
                    write_image(file, pixels, comment)
                else:
                    with tqdm(frames, total=args.frames, unit="frame") as counted:
                        write_video(file, counted, args.fps, comment)

    def make_each(self, pipe: Any, videos: Sequence[Video]) -> list[Video]:
        """Make the videos in turn, and return those that failed. Dead workers are replaced for the next.

        Raises if one cannot be written, since the work on the rest would be lost too.
        """
        failed = []
        for number, video in enumerate(videos, 1):
            say(f"Video {number} of {len(videos)}: {video.file.name}")
            try:
                say(f"Wrote {batch.add(video, partial(self.make, pipe, video))}")
            except Exception as error:  # It is printed whole, and sets the status.
                if _is_disk_fault(error):
                    raise WanSPError(
                        f"Stopped at video {number} of {len(videos)}, where the same command will go on. "
                        f"{error}"
                    ) from error
                cause = error if isinstance(error, WanSPError) else traceback.format_exc().rstrip()
                print(f"wan-sp: {video.file.name} failed: {cause}", file=sys.stderr)
                failed.append(video)
        return failed

    def _arguments(self, video: Video) -> dict[str, Any]:
        """Return the pipeline's arguments. Lists are copied, so that no call changes those of the next."""
        args = self._args
        prompts = {0: video.prompt, **causal.later_prompts(args)}
        texts = {block: self._text(prompt) for block, prompt in prompts.items()}
        return {
            **{name: list(x) if isinstance(x, list) else x for name, x in self._request.items()},
            **({} if args.guidance_2 is None else {"guidance_scale_2": args.guidance_2}),
            "prompt_embeds": texts if args.causal else texts[0],
            "negative_prompt_embeds": self._text(args.negative_prompt) if args.guidance > 1 else None,
            "num_inference_steps": args.steps,
            "guidance_scale": args.guidance,
            "generator": torch.Generator().manual_seed(video.seed),
        }

    def _text(self, prompt: str) -> Tensor:
        text = self._texts[prompt].to(self._devices[0])
        return F.pad(text, (0, 0, 0, self._args.text_tokens - text.shape[1]))


def _is_disk_fault(error: Exception) -> bool:
    """Whether the disk is full or failing. A refused permission may concern only one file, open elsewhere."""
    is_from_system = isinstance(error.__cause__, (OSError, av.FFmpegError))
    return type(error) is WanSPError and is_from_system and not isinstance(error.__cause__, PermissionError)


def _without_padding(text: Tensor) -> Tensor:
    """Move an embedding to host memory, without the zeros at its end. With them each takes 4 MB."""
    last = int(text[0].any(dim=1).cumsum(0).argmax())
    return text[:, : last + 1].to("cpu", copy=True)
