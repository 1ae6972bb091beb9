"""Take a clip chunk by chunk, and yield the ranks' tasks round by round."""

import logging
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.partition import Speeds, within
from wan_sp.vae.network import Network
from wan_sp.vae.schedule import Round, Schedule, SplitOptions, choose_split
from wan_sp.vae.state import frames_of
from wan_sp.vae.static_frames import StaticFrames, StaticFrameTracker

logger = logging.getLogger(__name__)


class Task(NamedTuple):
    """What one rank needs for one round."""

    split: str
    shards: Round
    input_shape: tuple[int, ...]
    """That of the whole clip. It has 0 frames if their number is not known."""
    x: Tensor
    """This rank's frames and rows of the input, with their overlap."""
    static_frames: StaticFrames
    frames: range
    """Those of the output that it makes. There are none if it is idle, or its shard is not kept."""
    rows: range
    shape: tuple[int, ...]
    """The shape of its output."""

    @property
    def place(self) -> tuple[slice, ...]:
        """The index of its output in the whole clip's."""
        return slice(None), slice(None), within(self.frames), within(self.rows), slice(None)


def bands_in(split: str, shards: Round, rank: int) -> tuple[tuple[range, ...], int]:
    """Return the bands into which a rank's frames are divided, and which of them is its own."""
    return (tuple(shard.rows for shard in shards), rank) if split == "rows" else ((shards[rank].rows,), 0)


class Stream:
    """One clip on its way through the encoder or the decoder."""

    def __init__(self, network: Network, options: SplitOptions, speeds: Speeds, frames: int = 0) -> None:
        """`frames` is the length of the input, if that is known."""
        self._network = network
        self._options = options
        self._speeds = speeds
        self._total = frames
        self._length = network.latents_in(frames) if frames else None
        self._tracker = StaticFrameTracker(network.source.rate, len(speeds))
        self._schedule: Schedule | None = None
        self._frames = 0  # Input frames so far.
        self._held: Tensor | None = None  # The last of them: an unfinished latent, and the halo.

    def push(self, chunk: Tensor) -> Iterator[list[Task]]:
        """Yield the ranks' tasks for each round that this chunk completes: under "halo", out of order."""
        if not chunk.shape[2]:
            return
        network, rate = self._network, self._network.source.rate
        self._schedule = schedule = self._schedule or self._plan(chunk.shape[3] // network.source.scale)
        x = self._after_held(chunk)
        done = network.latents_in(self._frames)
        self._frames += chunk.shape[2]
        latents = range(done, network.latents_in(self._frames))
        first = self._frames - x.shape[2]
        if latents.stop != self._length:  # More may come.
            self._held = x[:, :, max(0, (latents.stop - schedule.halo - 1) * rate + 1 - first) :].clone()
        for shards in schedule.assign(latents):
            yield self._tasks(schedule.split, shards, x, first)

    def _plan(self, rows: int) -> Schedule:
        network, split, speeds = self._network, self._options.split, self._speeds
        if split == "auto":
            split, reason = choose_split(self._length, rows, speeds)
            logger.info("VAE %s: vae_split=%r, since %s.", network.name, split, reason)
        exact = network.receptive_field
        halo = exact if self._options.halo_latents is None else self._options.halo_latents
        if split == "halo" and len(speeds) > 1:
            if self._length is not None and self._length <= halo + 1:
                warnings.warn(
                    f"vae_split='halo' gains nothing on a clip of {self._length} latent frames with a halo "
                    f"of {halo}, so one rank will {network.name} it; use vae_split='auto'.",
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
        """`x` holds the input from the frame `first` on."""
        network, (batch, channels, _, height, width) = self._network, x.shape
        input_shape, tasks = (batch, channels, self._total, height, width), []
        for rank, static_frames in enumerate(self._static_frames(split, shards, x, first)):
            shard, (bands, own) = shards[rank], bands_in(split, shards, rank)
            plan = network.plan(height, width, bands)
            frames = frames_of(shard.latents, network.source.rate)
            if shard.latents and shard.latents.start == shard.origin:  # A clip opens with a lone frame.
                frames = range(shard.origin * network.source.rate, frames.stop)
            part = x[:, :, within(frames, first), within(plan.routes[own].made[0])]
            made = frames_of(shard.latents, network.target.rate) if shard.kept else range(0)
            rows = plan.routes[own].made[-1]
            shape = batch, network.target.channels, len(made), len(rows), plan.levels[-1].width
            tasks.append(Task(split, shards, input_shape, part, static_frames, made, rows, shape))
        return tasks

    def _static_frames(self, split: str, shards: Round, x: Tensor, first: int) -> list[StaticFrames]:
        if not self._network.encodes or self._length == 1:
            return [StaticFrames()] * len(shards)
        # The host compares a round's frames while the device runs the round before. A device compares them
        # all at once, since the host must wait for its answer.
        stop = frames_of(range(max(shard.latents.stop for shard in shards)), self._network.source.rate).stop
        self._tracker.see(x[:, :, self._tracker.frames_seen - first : stop - first if x.is_cpu else None])
        return self._tracker.plan_round(shards, jointly=split == "cache")
