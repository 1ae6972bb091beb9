"""Sample clips from the model as it is now. Every rank takes part, since all hold some of the weights."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from PIL import Image
from torch import Tensor

from wan_sp.media.video_write import write_video
from wan_sp.models.loading.folders import EXPERTS
from wan_sp.models.transformer.parallelize import parallelize_transformer
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.models.vae.latents import normalised
from wan_sp.models.vae.parallelize import parallelize_vae
from wan_sp.models.video_size import latent_frames
from wan_sp.pipelines.causal.recipes import Recipe
from wan_sp.pipelines.causal.sampler import Sampler
from wan_sp.pipelines.generate import decode, quiet_loading
from wan_sp.sp_backend.memory.manager import Room
from wan_sp.training.data.clips import read_clip
from wan_sp.training.latent_cache import Cache
from wan_sp.training.run_spec import Job
from wan_sp.training.trainer import Learner, seeded


def first_frame(job: Job) -> Image.Image | None:
    if job.config.task != "i2v" or not job.config.sample_prompts:
        return None
    return read_clip(job.config.sample_image or job.clips[0].file, job.cut._replace(frames=1))[0]


@torch.no_grad()
def write_samples(learner: Learner, job: Job, cache: Cache, image: Image.Image | None, step: int) -> None:
    """Each prompt has the same noise at every step, so that the clips can be compared."""
    config, mesh, pipe = job.config, learner.mesh, _pipeline(learner, job)
    denoise = partial(_by_blocks, job.recipe) if job.recipe else _at_once
    for index, prompt in enumerate(config.sample_prompts):
        texts = torch.stack([cache.text(prompt), cache.text("")]).to(mesh.device)
        with learner.autocast():
            latents = denoise(pipe, job, texts, image, seeded(config.seed, "sample", index))
        frames = list(decode(pipe.vae, latents.float()))
        if mesh.is_leader:
            (config.output / "samples").mkdir(exist_ok=True)
            write_video(config.output / "samples" / f"step-{step:06d}-{index}.mp4", frames, job.cut.fps)


def _pipeline(learner: Learner, job: Job) -> Any:
    """The stock one, so that a sample is what its user will get. It is dropped again, to free the cards."""
    mesh, parts = (
        learner.mesh,
        {job.expert: learner.model, "vae": job.sources["vae"].load(learner.mesh.device)},
    )
    parallelize_vae(parts["vae"], mesh)
    for name in job.sources.keys() & set(EXPERTS) - {job.expert}:
        parts[name] = job.sources[name]._replace(dtype=learner.dtype).load(mesh.device)
        parallelize_transformer(parts[name], mesh)
        set_up_weights(parts[name], WeightOptions("offload"), mesh.sp, Room(mesh.device))
    stock = WanImageToVideoPipeline if job.config.task == "i2v" and not job.recipe else WanPipeline
    with quiet_loading():
        pipe = stock.from_pretrained(job.folder, text_encoder=None, tokenizer=None, **parts)
    if job.sees_image:
        pipe.image_encoder.to(mesh.device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _at_once(
    pipe: Any, job: Job, texts: Tensor, image: Image.Image | None, generator: torch.Generator
) -> Tensor:
    return pipe(
        **({"image": image} if image else {}),
        prompt_embeds=texts[:1],
        negative_prompt_embeds=texts[1:],
        height=job.cut.height,
        width=job.cut.width,
        num_frames=job.cut.frames,
        num_inference_steps=job.config.sample_steps,
        guidance_scale=job.config.sample_guidance,
        generator=generator,
        output_type="latent",
    ).frames


def _by_blocks(
    recipe: Recipe, pipe: Any, job: Job, texts: Tensor, image: Image.Image | None, generator: torch.Generator
) -> Tensor:
    config, cut, vae, cell = job.config, job.cut, pipe.vae, pipe.vae_scale_factor_spatial
    recipe = replace(recipe, num_inference_steps=config.sample_steps, guidance_scale=config.sample_guidance)
    shape, first = (1, vae.config.z_dim, recipe.block_frames, cut.height // cell, cut.width // cell), None
    if image:
        pixels = pipe.video_processor.preprocess(image)[:, :, None].to(vae.device)
        first = normalised(vae, vae.encode(pixels).latent_dist.mode())

    def noise() -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(vae.device)

    passes = {0: texts[: 1 + recipe.is_guided]}
    sampler = Sampler(recipe, pipe.scheduler, [pipe.transformer], None, passes, noise, first)
    return torch.cat(list(sampler.blocks(latent_frames(cut.frames))), dim=2)
