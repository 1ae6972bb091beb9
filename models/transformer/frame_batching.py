"""Run the 5B model with one timestep for each frame rather than one for each token, to save memory.

Stock makes a table of six vectors for each timestep, and an fp32 copy of that in every block. All
but attention works on single tokens, so the frames can pass as a batch of images with a timestep each.

Shapes:  B batch    C channels    F latent frames    k tokens in a frame    D width
"""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wan_sp.models.patching import has_user_hooks
from wan_sp.models.registry import blocks_of
from wan_sp.models.transformer.step_caches import caches_on
from wan_sp.sp_backend.devices import holds_data


def may_batch_frames(transformer: nn.Module) -> bool:
    """Whether frames may be folded into the batch: no step cache or user hook would see the new shapes."""
    layers = (x for whole in (transformer, *blocks_of(transformer)) for x in (whole, *whole.children()))
    return not (caches_on(transformer) or any(map(has_user_hooks, layers)))


class FramesAsBatch:
    """Folds a video's frames into the batch for one forward, and unfolds the output."""

    def __init__(self, transformer: WanTransformer3DModel) -> None:
        self._blocks = list(transformer.blocks) if isinstance(transformer, WanTransformer3DModel) else []
        self._frames = 1  # Of the current forward.
        self.handles = [handle for block in self._blocks for handle in _WholeVideos().attach(block)]

    def fold(self, transformer: WanTransformer3DModel, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the folded arguments, or nothing if this forward cannot be folded."""
        video, timestep = arguments["hidden_states"], arguments["timestep"]
        self._frames = 1
        if timestep.ndim != 2 or video.ndim != 5 or self._blocks != list(transformer.blocks):
            return {}
        depth, *patch = transformer.config.patch_size
        batch, _, frames, rows, columns = video.shape
        tokens = frames * (rows // patch[0]) * (columns // patch[1])
        if depth != 1 or timestep.shape != (batch, tokens) or not may_batch_frames(transformer):
            return {}
        by_frame = timestep.reshape(batch * frames, -1)
        # The one value that a forward reads from the device, before it has given it any work.
        if holds_data(timestep) and not torch.equal(by_frame, by_frame[:, :1].expand_as(by_frame)):
            return {}
        self._frames = frames
        return {"hidden_states": video.transpose(1, 2).flatten(0, 1)[:, :, None], "timestep": by_frame[:, 0]}

    def unfold(self, sample: Tensor) -> Tensor:
        """(B x F, C, 1, ...) -> (B, C, F, ...)"""
        if self._frames == 1:
            return sample
        return sample[:, :, 0].unflatten(0, (-1, self._frames)).transpose(1, 2).contiguous()


class _WholeVideos:
    """Gives one block's attention layers (B, F x k, D) in place of (B x F, k, D).

    It reads F from the block's own arguments, since gradient checkpointing runs a block again later.
    """

    def __init__(self) -> None:
        self._frames = 1

    def attach(self, block: Any) -> list[RemovableHandle]:
        handles = [block.attn1.register_forward_pre_hook(self._count)]
        for attn in (block.attn1, block.attn2):
            handles += [attn.register_forward_pre_hook(self._join), attn.register_forward_hook(self._part)]
        return handles

    def _count(self, attn: nn.Module, args: tuple[Any, ...]) -> None:
        rotary = args[3] if len(args) > 3 else None
        frames = max(1, rotary[0].shape[1] // args[0].shape[1]) if isinstance(rotary, tuple) else 1
        if frames != self._frames:  # torch.compile allows no side effect within a checkpoint.
            self._frames = frames

    def _join(self, attn: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._frames == 1:
            return None
        return args[0].unflatten(0, (-1, self._frames)).flatten(1, 2), *args[1:]

    def _part(self, attn: nn.Module, args: object, output: Tensor) -> Tensor | None:
        return None if self._frames == 1 else output.unflatten(1, (self._frames, -1)).flatten(0, 1)
