"""Sample clips from the model as it is now. Every rank takes part, since all hold some of the weights."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from PIL import Image
from torch import Tensor

from wan_sp.media.video_write import write_video
from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.transformer.parallelize import parallelize_transformer
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.models.vae.latents import normalize
from wan_sp.models.vae.parallelize import parallelize_vae
from wan_sp.models.video_size import latent_frames
from wan_sp.pipelines.causal.recipes import Recipe
from wan_sp.pipelines.causal.sampler import BlockSampler
from wan_sp.pipelines.generate import decode, quiet_loading
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.training.data.clips import inspect_clip, read_clip
from wan_sp.training.output_folder import sample_path
from wan_sp.training.run_spec import RunSpec
from wan_sp.training.trainer import Trainer, seeded


def first_frame(spec: RunSpec) -> Image.Image | None:
    """Read the image that samples start from, if any, at the size of its bucket."""
    if spec.config.task != "i2v" or not spec.config.sample_prompts:
        return None
    file = spec.config.sample_image or spec.clips[0].file
    aspect = inspect_clip(file, spec.clip_spec._replace(frames=1)).aspect
    return read_clip(file, spec.fitted(aspect)._replace(frames=1))[0]


@torch.no_grad()
def write_samples(
    trainer: Trainer,
    spec: RunSpec,
    embeddings: Mapping[str, Tensor],
    image: Image.Image | None,
    step: int,
    only_missing: bool,
    check_stop: Callable[[], None],
) -> None:
    """Write a clip for each sample prompt. Each has the same noise at every step, so that they compare.

    `embeddings` has the prompts and the empty one. `check_stop` is called after each step or block, on
    all ranks, and raises to end the sampling.
    """
    config, mesh = spec.config, trainer.mesh
    files = {index: sample_path(spec, step, index) for index in range(len(config.sample_prompts))}
    wanted = [index for index, file in files.items() if not (only_missing and file.exists())]
    if not (wanted := mesh.all_gather_object(wanted)[0]):
        return
    if image:
        spec = replace(spec, clip_spec=spec.clip_spec._replace(height=image.height, width=image.width))
    pipe = _pipeline(trainer, spec)
    denoise = partial(_by_blocks, spec.recipe) if spec.recipe else _at_once
    for index in wanted:
        texts = torch.stack([embeddings[config.sample_prompts[index]], embeddings[""]]).to(mesh.device)
        with trainer.autocast():
            latents = denoise(pipe, spec, texts, image, seeded(config.seed, "sample", index), check_stop)
        frames = list(decode(pipe.vae, latents.float()))
        if mesh.is_leader:
            _write(files[index], frames, spec.clip_spec.fps)


def _write(file: Path, frames: list[Any], fps: int) -> None:
    """Write a sample, or warn. It is not worth the steps since the last checkpoint."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_video(file, frames, fps)
    except (OSError, WanSPError) as error:
        cause = getattr(error.__cause__ or error, "strerror", error)
        warnings.warn(
            f"The sample {str(file)!r} could not be written ({cause}), so training goes on without it; "
            "check that the disk has room for the next checkpoint.",
            stacklevel=1,
        )


def _pipeline(trainer: Trainer, spec: RunSpec) -> Any:
    """Build a stock pipeline around the model, so that a sample is what its user will get."""
    mesh = trainer.mesh
    parts = {spec.expert: trainer.model, "vae": spec.sources["vae"].load(mesh.device)}
    parallelize_vae(parts["vae"], mesh)
    for name in spec.sources.keys() & set(EXPERTS) - {spec.expert}:
        parts[name] = spec.sources[name]._replace(dtype=trainer.dtype).load(mesh.device)
        parallelize_transformer(parts[name], mesh)
        set_up_weights(parts[name], WeightOptions("offload"), mesh.sp, DeviceMemory(mesh.device))
    stock = WanImageToVideoPipeline if spec.config.task == "i2v" and not spec.recipe else WanPipeline
    with quiet_loading():
        pipe = stock.from_pretrained(spec.folder, text_encoder=None, tokenizer=None, **parts)
    if spec.sees_image:
        pipe.image_encoder.to(mesh.device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _at_once(
    pipe: Any,
    spec: RunSpec,
    texts: Tensor,
    image: Image.Image | None,
    generator: torch.Generator,
    check_stop: Callable[[], None],
) -> Tensor:
    def after_step(*_: object) -> dict[str, Tensor]:
        check_stop()
        return {}

    return pipe(
        **({"image": image} if image else {}),
        prompt_embeds=texts[:1],
        negative_prompt_embeds=texts[1:],
        height=spec.clip_spec.height,
        width=spec.clip_spec.width,
        num_frames=spec.clip_spec.frames,
        num_inference_steps=spec.config.sample_steps,
        guidance_scale=spec.config.sample_guidance,
        generator=generator,
        output_type="latent",
        callback_on_step_end=after_step,
    ).frames


def _by_blocks(
    recipe: Recipe,
    pipe: Any,
    spec: RunSpec,
    texts: Tensor,
    image: Image.Image | None,
    generator: torch.Generator,
    check_stop: Callable[[], None],
) -> Tensor:
    config, clip_spec, vae, stride = spec.config, spec.clip_spec, pipe.vae, pipe.vae_scale_factor_spatial
    recipe = replace(recipe, num_inference_steps=config.sample_steps, guidance_scale=config.sample_guidance)
    shape = (1, vae.config.z_dim, recipe.block_frames, clip_spec.height // stride, clip_spec.width // stride)
    first = None
    if image:
        pixels = pipe.video_processor.preprocess(image)[:, :, None].to(vae.device)
        first = normalize(vae, vae.encode(pixels).latent_dist.mode())

    def noise() -> Tensor:
        check_stop()
        return torch.randn(shape, generator=generator, device="cpu").to(vae.device)

    passes = {0: texts[: 1 + recipe.is_guided]}
    sampler = BlockSampler(recipe, pipe.scheduler, [pipe.transformer], None, passes, noise, first)
    return torch.cat(list(sampler.blocks(latent_frames(clip_spec.frames))), dim=2)
