"""The driver: takes a clip chunk by chunk, has the ranks run its rounds, and yields the results."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from wan_sp.models.vae.geometry import Geometry, frames_of
from wan_sp.models.vae.schedule import Piece, Round, Schedule, SplitOptions, choose_split
from wan_sp.models.vae.static_frames import Stillness, StillnessTracker
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.partition import Speeds, within

logger = logging.getLogger(__name__)


class Task(NamedTuple):
    """What one rank needs for one round."""

    split: str
    pieces: Round
    x: Tensor
    stillness: Stillness
    shape: tuple[int, ...]
    """Of what it gives back: no frames, if it is idle or its piece is not kept."""


class Ranks(Protocol):
    """The ranks that run one clip."""

    speeds: Speeds

    def start(self, tasks: Sequence[Task]) -> Callable[[], Sequence[Tensor]]:
        """Start a round. Calling the result gives each rank's output; rounds are awaited in order."""

    def close(self) -> None:
        """Drop the clip's caches."""


class Block(NamedTuple):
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
        self._tracker = StillnessTracker(geometry.source.rate, len(ranks.speeds))
        self._schedule: Schedule | None = None
        self._frames = 0  # Input frames so far.
        self._held: Tensor | None = None  # The last of them: an unfinished latent, and the halo.

    def push(self, chunk: Tensor) -> Iterator[Block]:
        """The output that these further frames complete. Under `halo`, it is not in order."""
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
        for pieces in schedule.deal(latents):
            running.append((pieces, self._ranks.start(self._tasks(schedule.split, pieces, x, first))))
            if len(running) > 1:  # Workers have the next round at hand while this one's result travels.
                yield from self._blocks(schedule.split, *running.popleft())
        while running:
            yield from self._blocks(schedule.split, *running.popleft())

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

    def _tasks(self, split: str, pieces: Round, x: Tensor, first: int) -> list[Task]:
        source, target = self._geometry.source, self._geometry.target
        if self._geometry.encodes:
            verdicts = self._tracker.judge(pieces, jointly=split == "cache")
        else:
            verdicts = [Stillness()] * len(pieces)
        tasks = []
        for piece, stillness in zip(pieces, verdicts, strict=True):
            frames = frames_of(piece.latents, source.rate)
            if piece.latents and piece.latents.start == piece.origin:
                frames = range(piece.origin * source.rate, frames.stop)  # A clip opens with a lone frame.
            is_last_band = piece.rows.stop == x.shape[3] // source.scale  # It takes the odd pixels too.
            rows = slice(
                piece.rows.start * source.scale, None if is_last_band else piece.rows.stop * source.scale
            )
            columns = x.shape[4] // source.scale * target.scale
            shape = (
                len(x),
                target.channels,
                len(self._output_of(piece)),
                len(piece.rows) * target.scale,
                columns,
            )
            tasks.append(Task(split, pieces, x[:, :, within(frames, first), rows], stillness, shape))
        return tasks

    def _output_of(self, piece: Piece) -> range:
        return frames_of(piece.latents, self._geometry.target.rate) if piece.kept else range(0)

    def _blocks(self, split: str, pieces: Round, wait: Callable[[], Sequence[Tensor]]) -> list[Block]:
        blocks = [Block(self._output_of(piece), output) for piece, output in zip(pieces, wait(), strict=True)]
        blocks = [block for block in blocks if block.frames]
        if split == "rows":
            return [Block(blocks[0].frames, torch.cat([block.tensor for block in blocks], dim=3))]
        return blocks
