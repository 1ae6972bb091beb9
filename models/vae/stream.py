"""Take a clip chunk by chunk, have the ranks run its rounds, and yield the results."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from wan_sp.models.vae.geometry import Geometry, frames_of
from wan_sp.models.vae.schedule import Round, Schedule, Shard, SplitOptions, choose_split
from wan_sp.models.vae.static_frames import StaticFrames, StaticFrameTracker
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.partition import Speeds, within

logger = logging.getLogger(__name__)


class Task(NamedTuple):
    """What one rank needs for one round."""

    split: str
    shards: Round
    x: Tensor
    static_frames: StaticFrames
    shape: tuple[int, ...]
    """The shape of its output. That has no frames if it is idle, or its shard is not kept."""


class Ranks(Protocol):
    """The ranks that run one clip."""

    speeds: Speeds

    def start(self, tasks: Sequence[Task]) -> Callable[[], Sequence[Tensor]]:
        """Start a round. Calling the result gives each rank's output; rounds are awaited in order."""

    def close(self) -> None:
        """Drop the clip's caches."""


class OutputFrames(NamedTuple):
    """Some whole frames of the output."""

    frames: range
    tensor: Tensor


class Stream:
    """One clip on its way through the encoder or the decoder."""

    def __init__(self, geometry: Geometry, options: SplitOptions, ranks: Ranks, latents: int | None) -> None:
        """`latents` is the length of the clip, if that is known."""
        self._geometry = geometry
        self._options = options
        self._ranks = ranks
        self._length = latents
        self._tracker = StaticFrameTracker(geometry.source.rate, len(ranks.speeds))
        self._schedule: Schedule | None = None
        self._frames = 0  # Input frames so far.
        self._held: Tensor | None = None  # The last of them: an unfinished latent, and the halo.

    def push(self, chunk: Tensor) -> Iterator[OutputFrames]:
        """Yield the output that this chunk completes. Under "halo" it is not in order."""
        if not chunk.shape[2]:
            return
        geometry, rate = self._geometry, self._geometry.source.rate
        self._schedule = schedule = self._schedule or self._plan(chunk.shape[3] // geometry.source.scale)
        x = self._after_held(chunk)
        if geometry.encodes:
            self._tracker.see(chunk)
        done = geometry.latents_in(self._frames)
        self._frames += chunk.shape[2]
        latents = range(done, geometry.latents_in(self._frames))
        first = self._frames - x.shape[2]
        if latents.stop != self._length:  # More may come.
            self._held = x[:, :, max(0, (latents.stop - schedule.halo - 1) * rate + 1 - first) :].clone()

        running: deque[tuple[Round, Callable[[], Sequence[Tensor]]]] = deque()
        for shards in schedule.assign(latents):
            running.append((shards, self._ranks.start(self._tasks(schedule.split, shards, x, first))))
            if len(running) > 1:  # Workers already have the next round while this one's result travels.
                yield from self._outputs(schedule.split, *running.popleft())
        while running:
            yield from self._outputs(schedule.split, *running.popleft())

    def _plan(self, rows: int) -> Schedule:
        geometry, split, speeds = self._geometry, self._options.split, self._ranks.speeds
        if split == "auto":
            split, reason = choose_split(self._length, rows, speeds)
            logger.info("VAE %s: vae_split=%r, since %s.", geometry.name, split, reason)
        exact = geometry.receptive_field
        halo = exact if self._options.halo_latents is None else self._options.halo_latents
        if split == "halo" and len(speeds) > 1:
            if self._length is not None and self._length <= halo + 1:
                warnings.warn(
                    f"vae_split='halo' gains nothing on a clip of {self._length} latent frames with a halo "
                    f"of {halo}, so one rank will {geometry.name} it; use vae_split='auto'.",
                    stacklevel=1,
                )
            elif halo < exact:
                warnings.warn(
                    f"vae_halo_latents={halo} is shorter than the VAE's receptive field, so the result "
                    "is approximate; leave it out for the exact one.",
                    stacklevel=1,
                )
        return Schedule(split, rows, speeds, halo)

    def _after_held(self, chunk: Tensor) -> Tensor:
        held = self._held
        if held is None:
            return chunk
        if (len(held), held.shape[3:], held.dtype, held.device) != (
            len(chunk), chunk.shape[3:], chunk.dtype, chunk.device,
        ):  # fmt: skip
            raise InputError(
                "A chunk differs from the earlier ones in batch size, height, width, dtype or device; "
                "only the number of frames may change within a stream."
            )
        return torch.cat([held, chunk], dim=2) if held.shape[2] else chunk

    def _tasks(self, split: str, shards: Round, x: Tensor, first: int) -> list[Task]:
        source, target = self._geometry.source, self._geometry.target
        if self._geometry.encodes:
            static = self._tracker.plan_round(shards, jointly=split == "cache")
        else:
            static = [StaticFrames()] * len(shards)
        tasks = []
        for shard, static_frames in zip(shards, static, strict=True):
            frames = frames_of(shard.latents, source.rate)
            if shard.latents and shard.latents.start == shard.origin:
                frames = range(shard.origin * source.rate, frames.stop)  # A clip opens with a lone frame.
            is_last_band = shard.rows.stop == x.shape[3] // source.scale  # It takes the odd pixels too.
            rows = slice(
                shard.rows.start * source.scale, None if is_last_band else shard.rows.stop * source.scale
            )
            columns = x.shape[4] // source.scale * target.scale
            shape = (
                len(x),
                target.channels,
                len(self._output_of(shard)),
                len(shard.rows) * target.scale,
                columns,
            )
            tasks.append(Task(split, shards, x[:, :, within(frames, first), rows], static_frames, shape))
        return tasks

    def _output_of(self, shard: Shard) -> range:
        return frames_of(shard.latents, self._geometry.target.rate) if shard.kept else range(0)

    def _outputs(self, split: str, shards: Round, wait: Callable[[], Sequence[Tensor]]) -> list[OutputFrames]:
        parts = [
            OutputFrames(self._output_of(shard), output) for shard, output in zip(shards, wait(), strict=True)
        ]
        parts = [part for part in parts if part.frames]
        if split == "rows":
            return [OutputFrames(parts[0].frames, torch.cat([part.tensor for part in parts], dim=3))]
        return parts
