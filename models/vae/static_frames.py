"""Find encoder work that repeats because the input frames do not change.

Image-to-video encodes one image and then constant frames. Once the image has been still for as
long as a stage of the encoder can see, that stage's output and caches no longer change, so it need
not run. Deeper stages see further, and settle later.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.models.vae.geometry import frames_of
from wan_sp.models.vae.schedule import Round
from wan_sp.sp_backend.devices import holds_data


class StaticFrames(NamedTuple):
    """For one shard: which stages of the encoder see only unchanging frames."""

    reuse_depth: int = -1
    """A stage that sees back at most this many input frames can reuse its cached output."""
    cache_depth: int = -1
    """A stage that sees back at most this many should cache its output for the next shard."""


class StaticFrameTracker:
    """Tracks the runs of equal frames in a clip, and how far each rank has come."""

    def __init__(self, rate: int, ranks: int) -> None:
        self._rate = rate
        self._since: list[int] = []  # For each frame, the first of the run of equal frames that it ends.
        self._latest: Tensor | None = None
        self._reached = [-1] * ranks  # The last frame that each rank ran.

    def see(self, chunk: Tensor) -> None:
        frames = chunk.unbind(2)
        for same in _equal_to_previous(self._latest, frames):
            self._since.append(self._since[-1] if same else len(self._since))
        self._latest = frames[-1].clone()

    def plan_round(self, shards: Round, jointly: bool) -> list[StaticFrames]:
        """Return each rank's `StaticFrames` for the next round. Ranks that exchange caches skip `jointly`."""
        static = [StaticFrames()] * len(shards)
        active = [rank for rank, shard in enumerate(shards) if shard.latents]
        ends = {rank: frames_of(shards[rank].latents, self._rate)[-1] for rank in active}
        for team in [active] if jointly else [[rank] for rank in active]:
            shard, end = shards[team[0]], ends[team[-1]]
            since = max(self._since[end], shard.origin * self._rate)
            reached = -1 if shard.latents.start == shard.origin else min(self._reached[rank] for rank in team)
            for rank in team:
                static[rank] = StaticFrames(reuse_depth=reached - since, cache_depth=end - since)
                self._reached[rank] = ends[rank]
        return static


def _equal_to_previous(latest: Tensor | None, frames: tuple[Tensor, ...]) -> list[bool]:
    """Return whether each frame equals the one before, with little memory and one device synchronization."""
    pairs = [(a, b) for a, b in zip((latest, *frames), frames, strict=False) if a is not None]
    if not pairs or not holds_data(frames[0]):
        return [False] * len(frames)
    return [False] * (latest is None) + torch.stack([(a == b).all() for a, b in pairs]).tolist()
