"""The flow-matching loss on a batch of clips of any lengths, whole or by teacher forcing.

Shapes:  B batch    C channels    F latent frames    H, W latent rows and columns
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wan_sp.models.transformer.frame_metadata import FrameMetadata, frame_timesteps
from wan_sp.pipelines.causal.sampler import TIMESTEPS
from wan_sp.sp_backend.attention.masks import VisibleFrames

_PADDING: VisibleFrames = (range(1),)
"""What a padded frame sees. Nothing sees it, but seeing nothing would make it NaN."""


class Example(NamedTuple):
    """One clip, with all that is drawn at random for it."""

    latents: Tensor
    """(C, F, H, W)"""
    noise: Tensor
    levels: Sequence[float]
    """The noise levels, from 0 to 1: one for each block, or one for the clip."""
    texts: Mapping[int, Tensor]
    """Text embeddings, keyed by the block at which each starts."""
    condition: Tensor | None = None
    image: Tensor | None = None

    @property
    def frames(self) -> int:
        return self.latents.shape[1]


@dataclass(frozen=True)
class Objective:
    shift: float = 1.0
    levels: tuple[float, float] = (0.0, 1.0)
    """The range from which noise levels are drawn. Each expert has its own."""
    gives_first: bool = False
    """The first frame is shown clean, and is no part of the loss."""
    block_frames: int | None = None
    """Set for teacher forcing."""

    def tokens(self, example: Example, patch: Sequence[int]) -> int:
        """Return how many of the example's tokens enter the loss."""
        return (example.frames - self.gives_first) * (example.latents.shape[2:].numel() // math.prod(patch))

    def error(self, model: Any, examples: Sequence[Example], device: torch.device) -> Tensor:
        """Return the sum, over the tokens that enter the loss, of each one's mean squared error."""
        clean = _padded([x.latents for x in examples], device)
        noise = _padded([x.noise for x in examples], device)
        frames = range(clean.shape[2])
        counts = [[self.gives_first <= frame < x.frames for frame in frames] for x in examples]
        by_frame = [
            [x.levels[min(self._block(frame), len(x.levels) - 1)] for frame in frames] for x in examples
        ]
        levels, is_counted = (torch.tensor(x, device="cpu").to(device) for x in (by_frame, counts))
        if self.gives_first:
            levels[:, 0] = 0
        noisy = clean.lerp(noise, levels[:, None, :, None, None])

        arguments = (self._forced if self.block_frames else self._whole)(examples, clean, noisy, levels)
        if arguments["timestep"].ndim == 2:
            arguments["timestep"] = frame_timesteps(arguments["timestep"], clean, model.config.patch_size)
        velocity = model(**arguments, return_dict=False)[0][:, :, -len(frames) :]
        miss = torch.where(is_counted[:, None, :, None, None], velocity.float() - (noise - clean), 0)
        return miss.square().sum() / (clean.shape[1] * math.prod(model.config.patch_size))

    def _block(self, frame: int) -> int:
        return frame // self.block_frames if self.block_frames else 0

    def _whole(
        self, examples: Sequence[Example], clean: Tensor, noisy: Tensor, levels: Tensor
    ) -> dict[str, Any]:
        frames, device = clean.shape[2], clean.device
        arguments: dict[str, Any] = {
            "hidden_states": noisy,
            "timestep": TIMESTEPS * (levels if self.gives_first else levels[:, 0]),
            "encoder_hidden_states": torch.stack([x.texts[0] for x in examples]).to(clean),
        }
        if conditions := [x.condition for x in examples if x.condition is not None]:
            arguments["hidden_states"] = torch.cat([noisy, _padded(conditions, device)], dim=1)
        if images := [x.image for x in examples if x.image is not None]:
            arguments["encoder_hidden_states_image"] = torch.stack(images).to(clean)
        if any(x.frames < frames for x in examples):
            mask = tuple(
                ((range(x.frames),),) * x.frames + (_PADDING,) * (frames - x.frames) for x in examples
            )
            arguments["attention_kwargs"] = FrameMetadata(mask=mask).as_kwargs()
        return arguments

    def _forced(
        self, examples: Sequence[Example], clean: Tensor, noisy: Tensor, levels: Tensor
    ) -> dict[str, Any]:
        """Return the model's arguments for teacher forcing: the clean frames, followed by the noisy ones."""
        frames = range(clean.shape[2])
        changes = sorted({block for x in examples for block in x.texts})
        texts = [x.texts[max(b for b in x.texts if b <= block)] for x in examples for block in changes]
        frame_metadata = FrameMetadata(
            times=tuple(frames) * 2,
            mask=tuple(self._forcing_mask(x.frames, len(frames)) for x in examples),
            prompts=tuple(sum(block <= self._block(frame) for block in changes) - 1 for frame in frames) * 2,
        )
        return {
            "hidden_states": torch.cat([clean, noisy], dim=2),
            "timestep": TIMESTEPS * F.pad(levels, (len(frames), 0)),
            "encoder_hidden_states": torch.stack(texts).to(clean),
            "attention_kwargs": frame_metadata.as_kwargs(),
        }

    def _forcing_mask(self, length: int, padded: int) -> tuple[VisibleFrames, ...]:
        """Build the mask in which each block sees itself and the clean blocks before it."""
        size, padding = self.block_frames or length, [_PADDING] * (padded - length)
        starts = (self._block(frame) * size for frame in range(length))
        blocks = [(start, min(start + size, length)) for start in starts]
        clean = [(range(stop),) for _, stop in blocks]
        noisy = [(range(start), range(padded + start, padded + stop)) for start, stop in blocks]
        return (*clean, *padding, *noisy, *padding)


def _padded(clips: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack clips as (B, C, F, H, W), padding the shorter ones with zeros."""
    frames = max(x.shape[1] for x in clips)
    return torch.stack([F.pad(x, (0, 0, 0, 0, 0, frames - x.shape[1])) for x in clips]).to(device)
