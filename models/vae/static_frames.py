"""Find work that repeats because the picture stands still.

Image-to-video encodes one picture and then constant frames. Once the picture has been still for as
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
    """For one piece: how far back a stage may see, in input frames, and still..."""

    reuse_depth: int = -1
    """...give the same frame as it last gave."""
    cache_depth: int = -1
    """...give, now, a frame that the next piece may repeat."""


class StaticFrameTracker:
    """Follows a clip's frames as they come, and each rank's way through them."""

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
        """Judge the next round. Ranks that exchange caches must skip a stage `jointly`."""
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
    """A frame at a time, to need no memory to speak of, and with one wait for the device."""
    pairs = [(a, b) for a, b in zip((latest, *frames), frames, strict=False) if a is not None]
    if not pairs or not holds_data(frames[0]):
        return [False] * len(frames)
    return [False] * (latest is None) + torch.stack([(a == b).all() for a, b in pairs]).tolist()
