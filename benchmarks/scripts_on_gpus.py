"""A script's generation and a step of training at real size, beside stock diffusers on one GPU."""

import tempfile
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from driver import main, report
from halves import on_halves
from training_steps import our_lora_step, stock_lora_step

import wan_sp
from wan_sp.sp_backend.devices import resolve_devices
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.pool.pool import RemoteHandle
from wan_sp.tools import tiny_models
from wan_sp.tools.measure.case import Case, noise, random_model
from wan_sp.tools.measure.on_ranks import Bench, OnRanks
from wan_sp.tools.measure.runner import Variant, take_turns, timed
from wan_sp.training.loss import Example

TOLERANCE = 0.1
"""Both sides compute in 16 bits, for several steps."""


def generated(pipe: Any, case: Case, steps: int) -> torch.Tensor:
    texts = noise(2, 1, case.text_tokens, case.transformer["text_dim"]).to(pipe.device)
    inputs = dict(zip(("prompt_embeds", "negative_prompt_embeds"), texts, strict=True))
    inputs |= {"num_frames": case.frames, "height": case.height, "width": case.width}
    pipe.set_progress_bar_config(disable=True)
    frames = pipe(**inputs, num_inference_steps=steps, generator=torch.Generator().manual_seed(0)).frames
    return torch.from_numpy(frames)


def compare(
    model: str = "1.3B", blocks: int = 30, steps: int = 4, halves: bool = False, repeats: int = 3
) -> None:
    """Time a guided generation, from embeddings to frames, and a step of training a LoRA on such a clip.

    It uses all the GPUs, or with --halves two halves of one. On CPUs the video is a miniature.
    """
    with ExitStack() as stack:
        stack.enter_context(on_halves() if halves else nullcontext())
        devices = resolve_devices(
            None if torch.cuda.device_count() > 1 else 2, "cuda:0,cuda:0" if halves else None
        )
        case, alone = Case.of(model, devices[0], blocks), Group(devices[0])
        stock = WanPipeline(
            transformer=random_model(WanTransformer3DModel, case.transformer, case.dtype, alone),
            vae=random_model(AutoencoderKLWan, case.vae, torch.float32, alone),
            **tiny_models.text_components(),
        ).to(devices[0])
        stock.save_pretrained(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        dtypes = {"default": case.dtype, "vae": torch.float32}
        ours = wan_sp.WanSPPipeline.from_pretrained(folder, torch_dtype=dtypes, devices=devices)
        pipes = {"stock": stock, "wan-sp": stack.enter_context(ours.to(devices[0]))}
        works = {
            name: timed(partial(generated, pipe, case, steps), devices[0]) for name, pipe in pipes.items()
        }
        video = f"{case.name} at {case.width}x{case.height}x{case.frames}"
        variants = [Variant.of(name, work, TOLERANCE) for name, work in works.items()]
        report(f"{steps} guided steps of {video}, and the decode in fp32", take_turns(variants, repeats))

        text = noise(case.text_tokens, case.transformer["text_dim"])
        example = Example(*noise(2, case.transformer["in_channels"], *case.latents), [0.5], {0: text})
        bench = stack.enter_context(closing(RemoteHandle(ours.transformer.handle.pool, Bench)))
        variants = [
            Variant(
                name,
                OnRanks(bench, partial(build, folder / "transformer", example), name == "stock"),
                TOLERANCE,
            )
            for name, build in (("stock", stock_lora_step), ("wan-sp", our_lora_step))
        ]
        report(f"A step of training a LoRA on {video}", take_turns(variants, repeats, keeps_going=False))


if __name__ == "__main__":
    main(compare)
