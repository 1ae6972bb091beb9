"""Denoise block after block, each against the cached keys and values of those before it.

Latents are (1, channels, frames, rows, columns), in fp32.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import UniPCMultistepScheduler
from torch import Tensor

from wan_sp.models.transformer.frame_metadata import FrameMetadata, frame_timesteps
from wan_sp.pipelines.causal.recipes import Recipe
from wan_sp.sp_backend.attention.kv_cache import KeyValueCache

TIMESTEPS = 1000
"""The timestep of pure noise."""


def shifted(level: Any, shift: float) -> Any:
    """Apply the flow-matching shift to a noise level. A shift of `1 / shift` undoes it."""
    return shift * level / (1 + (shift - 1) * level)


@dataclass(frozen=True)
class BlockSampler:
    """Denoises one video block by block."""

    recipe: Recipe
    scheduler: Any
    experts: Sequence[Any]
    """Parallelized transformers or their proxies, the high-noise expert first."""
    boundary: float | None
    """The noise level below which the last expert takes over."""
    texts: Mapping[int, Tensor]
    """Keyed by the block at which each starts. With guidance each is a batch of two: positive, negative."""
    noise: Callable[[], Tensor]
    """Draws the noise for one block."""
    first_frame: Tensor | None = None

    @torch.no_grad()
    def blocks(self, frames: int) -> Iterator[Tensor]:
        """Yield blocks up to `frames` latent frames. The last one is made whole, and then cut."""
        size = self.recipe.block_frames
        starts = range(0, frames, size)
        sink = min(self.recipe.sink_frames, len(starts) * size)
        cache = KeyValueCache(sink, min(self.recipe.window_frames, len(starts) * size - sink))
        text, recent = self.texts[0], None
        for index, start in enumerate(starts):
            # A block is stored only now, so that its frames are shown sooner, and the last never is.
            if recent is not None and index in self.texts and self.recipe.recaches:
                again = start if start <= sink + cache.window else cache.window
                self._store(recent[:, :, -again:], start, self.texts[index], cache)
            elif recent is not None:
                self._store(recent[:, :, -size:], start, text, cache)
            text = self.texts.get(index, text)
            block = self._denoise(FrameMetadata(tuple(range(start, start + size)), cache=cache), text)
            recent = (
                block if recent is None else torch.cat([recent, block], 2)[:, :, -(sink + cache.window) :]
            )
            yield block[:, :, : frames - start]

    def _denoise(self, frame_metadata: FrameMetadata, text: Tensor) -> Tensor:
        given = self.first_frame if frame_metadata.times[0] == 0 else None

        def with_given(x: Tensor) -> Tensor:
            return x if given is None else torch.cat([given, x[:, :, 1:]], dim=2)

        def velocity(x: Tensor, timestep: float) -> Tensor:
            expert = self.experts[-1 if timestep < (self.boundary or 0) * TIMESTEPS else 0]
            timesteps = x.new_full((1,), timestep)
            if given is not None:
                by_frame = timesteps * (torch.arange(x.shape[2], device=x.device) > 0)
                timesteps = frame_timesteps(by_frame[None], x, expert.config.patch_size)
            passes = _forward(expert, with_given(x), timesteps, text, frame_metadata).float()
            return passes if len(passes) == 1 else passes[1:].lerp(passes[:1], self.recipe.guidance_scale)

        return with_given((self._jump if self.recipe.is_distilled else self._follow_scheduler)(velocity))

    def _jump(self, velocity: Callable[[Tensor, float], Tensor]) -> Tensor:
        steps, clean = self.recipe.num_inference_steps, None
        for step in range(steps):
            level = shifted(1 - step / steps, self.recipe.shift or 1)
            x = self.noise() if clean is None else clean.lerp(self.noise(), level)
            clean = x - level * velocity(x, level * TIMESTEPS)
        assert clean is not None
        return clean

    def _follow_scheduler(self, velocity: Callable[[Tensor, float], Tensor]) -> Tensor:
        if shift := self.recipe.shift:
            scheduler = _wan_unipc(self.recipe.num_inference_steps, shift)
        else:
            scheduler = self.scheduler.from_config(self.scheduler.config)
            scheduler.set_timesteps(self.recipe.num_inference_steps)
        scheduler.set_begin_index(0)
        x = self.noise()
        for timestep in scheduler.timesteps:
            x = scheduler.step(velocity(x, float(timestep)), timestep, x, return_dict=False)[0]
        return x

    def _store(self, clean: Tensor, stop: int, text: Tensor, cache: KeyValueCache) -> None:
        """Run the clean frames that end at `stop` through each expert, to store their keys and values."""
        frame_metadata = FrameMetadata(tuple(range(stop - clean.shape[2], stop)), cache=cache)
        for expert in self.experts:
            _forward(expert, clean, clean.new_zeros(1), text, frame_metadata)


def _wan_unipc(steps: int, shift: float) -> UniPCMultistepScheduler:
    """Return UniPC on the schedule of Wan's own code, which LongLive 2.0 runs.

    Before the shift its levels fall evenly from 0.999 to 0. diffusers' differ, and also between its versions.
    """
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    scheduler.set_timesteps(steps)
    levels = shifted(
        torch.linspace(1 - 1 / TIMESTEPS, 0, steps + 1, dtype=torch.float64, device="cpu"), shift
    )
    scheduler.sigmas, scheduler.timesteps = levels.float(), (levels[:-1] * TIMESTEPS).long()
    return scheduler


def _forward(
    expert: Any, x: Tensor, timesteps: Tensor, text: Tensor, frame_metadata: FrameMetadata
) -> Tensor:
    return expert(
        hidden_states=torch.cat([x.to(expert.dtype)] * len(text)),
        timestep=torch.cat([timesteps] * len(text)),
        encoder_hidden_states=text.to(x.device, expert.dtype),
        attention_kwargs=frame_metadata.as_kwargs(),
        return_dict=False,
    )[0]
