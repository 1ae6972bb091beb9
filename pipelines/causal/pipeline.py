"""The pipeline that makes a video block by block, and yields its frames as they come."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import WanPipeline
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from wan_sp.models.limits import check_request, check_video
from wan_sp.models.loading.folders import experts_of
from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.loading.lora_sources import find_lora
from wan_sp.models.oom import memory_advice
from wan_sp.models.patching import execution_device
from wan_sp.models.transformer.step_caches import caches_on
from wan_sp.models.vae.latents import denormalize, normalize
from wan_sp.models.vae.parallelize import stream_decode
from wan_sp.models.video_size import latent_frames, video_frames
from wan_sp.pipelines.base import ParallelPipeline, lock_all, run_on_rank0, with_options
from wan_sp.pipelines.causal import recipes
from wan_sp.pipelines.causal.recipes import Recipe
from wan_sp.pipelines.causal.sampler import BlockSampler
from wan_sp.sp_backend.errors import InputError, UnsupportedError, check_choice, check_count

_FRAMES = 81
_stored_recipes = WeakIdKeyDictionary()  # By transformer, since pipelines may share one.


class WanSPCausalPipeline(ParallelPipeline, WanPipeline):
    """Makes long video block by block, each block on all the ranks. Options: see `WanSPPipeline`."""

    stock = WanPipeline
    __init__ = with_options(stock.__init__)
    encode_prompt = run_on_rank0(stock.encode_prompt)
    _lora_recipes: Mapping[str, Recipe] = {}

    def __call__(self, prompt: Any = None, *, return_dict: bool = True, **arguments: Any) -> Any:
        """Return the whole video, as `WanPipeline` does. The arguments are those of `stream`."""
        parts, kind = self.stream(prompt, **arguments), arguments.get("output_type", "np")
        check_video(
            1, arguments.get("num_frames", _FRAMES), *(arguments.get(x, 1) for x in ("height", "width"))
        )
        joins: dict[str, Any] = {
            "np": lambda frames: np.stack(frames)[None],
            "pt": lambda frames: torch.stack(frames)[None],
            "pil": lambda frames: [frames],
            "latent": lambda blocks: torch.cat(blocks, dim=2),
        }
        video = joins[kind](list(parts))
        return WanPipelineOutput(frames=video) if return_dict else (video,)

    @torch.no_grad()
    def stream(
        self,
        prompt: str | Mapping[int, str] | None = None,
        *,
        negative_prompt: str | None = None,
        image: Any = None,
        height: int = 480,
        width: int = 832,
        num_frames: int = _FRAMES,
        recipe: str | None = None,
        block_frames: int | None = None,
        window_frames: int | None = None,
        sink_frames: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        generator: torch.Generator | None = None,
        prompt_embeds: Tensor | Mapping[int, Tensor] | None = None,
        negative_prompt_embeds: Tensor | None = None,
        output_type: str = "np",
        max_sequence_length: int = 512,
    ) -> Iterator[Any]:
        """Check the request now, and return the frames of one video, which are made as they are taken.

        Args:
            prompt: One, or several by the block at which each takes over: `{0: "it stands", 8: "it flies"}`.
            image: The first frame.
            num_frames: Any number.
            recipe: "self-forcing", "longlive", "longlive-2" or "plain". By default, the one that the
                checkpoint's file shows. It gives the defaults of the next five.
            block_frames: The latent frames that are denoised together. Each stands for four frames.
            window_frames: The latest latent frames that a block sees, its own among them.
            sink_frames: The first latent frames of the video, which every block sees.
            output_type: "np", "pt" or "pil" for single frames, or "latent" for blocks.
        """
        experts = list(experts_of(self).values())
        known = self._own_recipe() if recipe is None else recipes.named_recipe(recipe)
        chosen = (known or Recipe()).changed(
            block_frames=block_frames,
            window_frames=window_frames,
            sink_frames=sink_frames,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
        )
        settings = {"height": height, "width": width, "num_frames": num_frames, "output_type": output_type}
        settings |= {
            "max_sequence_length": max_sequence_length,
            "an image": image is not None,
            **vars(chosen),
        }
        prompts = _by_block(prompt, prompt_embeds)
        executor = self._open_executor()
        executor.prepare_generation(self, settings | {"the blocks of the prompts": set(prompts)})
        self._check(chosen, settings)
        chosen.check_prompts(prompts, num_frames)
        against = negative_prompt if negative_prompt_embeds is None else negative_prompt_embeds
        if not chosen.is_guided and (isinstance(against, Tensor) or against):
            raise InputError(
                "A negative prompt has no effect at a guidance of 1; drop it, or raise the guidance."
            )
        if known is None:
            warnings.warn(
                "This checkpoint was not trained to make video block by block, so it will jump and "
                "drift; use LongLive's or Self-Forcing's weights, or tune it with `wan-sp train`.",
                stacklevel=3,
            )

        self._prepare_models()
        device, spatial_stride = execution_device(self), self.vae_scale_factor_spatial
        shape = (
            1,
            experts[0].config.in_channels,
            chosen.block_frames,
            height // spatial_stride,
            width // spatial_stride,
        )
        with memory_advice(executor.options.weight_placement):
            negative = [self._embed(against, max_sequence_length)] if chosen.is_guided else []
            texts = {
                x: _batch([self._embed(prompts[x], max_sequence_length), *negative]) for x in sorted(prompts)
            }
            first = None if image is None else self._encode_first(image, height, width).to(device)

        def noise() -> Tensor:
            return executor.run_on_rank0(lambda: randn_tensor(shape, generator, device, torch.float32))

        sampler = BlockSampler(
            chosen, self.scheduler, experts, self.config.boundary_ratio, texts, noise, first
        )
        blocks = self._blocks(sampler, num_frames)
        return blocks if output_type == "latent" else self._frames(blocks, num_frames, output_type)

    def _check(self, recipe: Recipe, settings: dict[str, Any]) -> None:
        check_choice("output_type", settings["output_type"], ("np", "pt", "pil", "latent"))
        for name in ("height", "width", "num_frames"):
            check_count(name, settings[name], 1)
        if self._open_executor().options.cfg_parallel is True:
            raise UnsupportedError(
                "Both guidance passes share the ranks that hold the cache; set cfg_parallel='auto'."
            )
        for expert in experts_of(self).values():
            recipes.check_streamable(expert.config)
            if caches := caches_on(expert):
                raise UnsupportedError(f"{min(caches)} would skip work that later blocks need; disable it.")
            spatial_stride = self.vae_scale_factor_spatial
            if any(
                settings[name] % (side := spatial_stride * expert.config.patch_size[1])
                for name in ("height", "width")
            ):
                raise InputError(f"The height and width must be multiples of {side}; change them.")
            at_once = recipe.sink_frames + recipe.window_frames if recipe.recaches else recipe.block_frames
            frames = max(recipe.block_frames, min(at_once, latent_frames(settings["num_frames"])))
            check_request(settings | {"num_frames": video_frames(frames)}, expert.config, spatial_stride)

    def _embed(self, prompt: str | Tensor | None, tokens: int) -> Tensor:
        if isinstance(prompt, Tensor):
            return self._open_executor().run_on_rank0(lambda: prompt)
        options = {"do_classifier_free_guidance": False, "max_sequence_length": tokens}
        return self.encode_prompt(prompt or "", **options)[0]

    def _encode_first(self, image: Any, height: int, width: int) -> Tensor:
        pixels = self._open_executor().run_on_rank0(
            lambda: self.video_processor.preprocess(image, height, width)
        )
        if len(pixels) != 1:
            raise InputError(f"A stream is one video, but {len(pixels)} first frames were given; give one.")
        encoded = self.vae.encode(pixels[:, :, None].to(execution_device(self), self.vae.dtype))
        return normalize(self.vae, encoded.latent_dist.mode())

    def _blocks(self, sampler: BlockSampler, frames: int) -> Iterator[Tensor]:
        """Yield the latent blocks. Between two, the caller's code runs, and may use the same ranks."""
        executor, blocks = self._open_executor(), sampler.blocks(latent_frames(frames))
        with executor.session() as resumed:
            for _ in self.progress_bar(range(sampler.recipe.blocks_in(frames))):
                self._open_executor()
                with lock_all(sampler.experts), resumed(), memory_advice(executor.options.weight_placement):
                    block = next(blocks)
                yield block
        self.maybe_free_model_hooks()

    def _frames(self, blocks: Iterator[Tensor], count: int, output_type: str) -> Iterator[Any]:
        for chunk in stream_decode(self.vae, (denormalize(self.vae, block) for block in blocks)):
            yield from self.video_processor.postprocess_video(chunk, output_type)[0][:count]
            count -= chunk.shape[2]

    # The recipe goes with the weights.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in EXPERTS and value is not None:
            _stored_recipe(vars(self)[name])  # Read now, since its file or the working directory may change.

    def _own_recipe(self, with_loras: bool = True) -> Recipe | None:
        active = self.get_active_adapters() if with_loras and self._lora_recipes else []
        of_lora = next((self._lora_recipes[name] for name in active if name in self._lora_recipes), None)
        return of_lora or _stored_recipe(next(iter(experts_of(self).values()))).take()

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **kwargs: Any,
    ) -> None:
        """Load a LoRA, with its recipe if `wan-sp train` tuned it block by block."""
        source = pretrained_model_name_or_path_or_dict
        before = {name for names in self.get_list_adapters().values() for name in names}
        super().load_lora_weights(source, adapter_name, hotswap, **kwargs)
        names = {adapter_name} if adapter_name else set(self.get_active_adapters()) - before
        config = next(iter(experts_of(self).values())).config
        recipe = None if isinstance(source, Mapping) else recipes.recipe_of(find_lora(source, kwargs), config)
        kept = {name: x for name, x in self._lora_recipes.items() if name not in names}
        self._lora_recipes = kept | (dict.fromkeys(names, recipe) if recipe else {})

    def _save_own_files(self, folder: Path) -> None:
        if recipe := self._own_recipe(with_loras=False):
            part = folder / next(iter(experts_of(self)))
            part.mkdir(exist_ok=True)
            (part / recipes.FILE).write_text(recipe.as_json())


def _stored_recipe(model: Any) -> recipes.StoredRecipe:
    """Return the recipe in a transformer's file, as it was when this was first asked."""
    if model not in _stored_recipes:
        path = model.config.get("_name_or_path")
        _stored_recipes[model] = (
            recipes.read_recipe(Path(path), model.config) if path else recipes.StoredRecipe()
        )
    return _stored_recipes[model]


def _by_block(prompt: Any, embeddings: Any) -> Mapping[int, str | Tensor]:
    if (prompt is None) == (embeddings is None):
        raise InputError("Give either a prompt or prompt_embeds.")
    given, kind = (prompt, str) if embeddings is None else (embeddings, Tensor)
    by_block = given if isinstance(given, Mapping) else {0: given}
    if not all(isinstance(each, kind) for each in by_block.values()):
        raise InputError(
            "A stream is one video; give one prompt, or several by block: {0: 'it stands', 8: 'it flies'}."
        )
    return by_block


def _batch(texts: list[Tensor]) -> Tensor:
    if any(x.ndim != 3 or x.shape != (1, *texts[0].shape[1:]) for x in texts):
        shapes = " and ".join(str(tuple(x.shape)) for x in texts)
        raise InputError(
            f"Embeddings of shape {shapes} do not suit one video; give (1, tokens, width), alike."
        )
    return torch.cat([x.to(texts[0]) for x in texts])
