"""Find encoder work that repeats because the input frames do not change.

Image-to-video encodes one image and then constant frames. Once the image has been still for as
long as a step of the encoder can see, that step's output and caches no longer change, so it need
not run. Deeper steps see further, and settle later.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.devices import holds_data
from wan_sp.vae.schedule import Round
from wan_sp.vae.state import frames_of


class StaticFrames(NamedTuple):
    """For one shard: which steps of the encoder see only unchanging frames."""

    reuse_depth: int = -1
    """The steps that see back at most this many input frames are skipped: their output was saved."""
    save_depth: int = -1
    """The output of those that see back at most this many is to be saved for the next shard."""


class StaticFrameTracker:
    """Tracks the runs of equal frames in a clip, and what each rank has saved."""

    def __init__(self, rate: int, ranks: int) -> None:
        self._rate = rate
        self._since: list[int] = []  # For each frame, the first of the run of equal frames that it ends.
        self._latest: Tensor | None = None
        self._saved = [(-1, -1)] * ranks  # The first frame of the run, and the depth.

    @property
    def frames_seen(self) -> int:
        return len(self._since)

    def see(self, chunk: Tensor) -> None:
        if frames := chunk.unbind(2):
            for same in _equal_to_previous(self._latest, frames):
                self._since.append(self._since[-1] if same else len(self._since))
            self._latest = frames[-1].clone()

    def plan_round(self, shards: Round, jointly: bool) -> list[StaticFrames]:
        """Return each rank's `StaticFrames` for the next round. Ranks that exchange caches skip `jointly`."""
        static = [StaticFrames()] * len(shards)
        active = [rank for rank, shard in enumerate(shards) if shard.latents]
        for team in [active] if jointly else [[rank] for rank in active]:
            shard, ends = shards[team[0]], [frames_of(shards[rank].latents, self._rate)[-1] for rank in team]
            since, depth = max(self._since[ends[-1]], shard.origin * self._rate), self._saved[team[0]][1]
            goes_on = shard.latents.start > shard.origin
            reuses = goes_on and all(self._saved[rank] == (since, depth) for rank in team)
            for rank in team:
                static[rank] = StaticFrames(depth if reuses else -1, save_depth=ends[0] - since)
                self._saved[rank] = since, ends[0] - since
        return static


def _equal_to_previous(latest: Tensor | None, frames: tuple[Tensor, ...]) -> list[bool]:
    """Return whether each frame equals the one before, with little memory and one device synchronization."""
    pairs = [(a, b) for a, b in zip((latest, *frames), frames, strict=False) if a is not None]
    if not pairs or not holds_data(frames[0]):
        return [False] * len(frames)
    if frames[0].is_cpu:  # `equal` stops at the first difference.
        return [False] * (latest is None) + [torch.equal(a, b) for a, b in pairs]
    return [False] * (latest is None) + torch.stack([(a == b).all() for a, b in pairs]).tolist()
