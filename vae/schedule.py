"""Decide which rank runs which latent frames and rows of a clip, round by round."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from wan_sp.sp_backend.errors import InputError, check_choice, check_count
from wan_sp.sp_backend.partition import Speeds, spans, split
from wan_sp.vae import SPLITS

_ROWS_ALLOWANCE = 1.25
"""`auto` takes `rows` until its busiest rank has this much more work than under `cache`, which
exchanges at every convolution and needs a whole frame's memory on each rank."""


@dataclass(frozen=True)
class SplitOptions:
    split: str = "auto"
    halo_latents: int | None = None

    def __post_init__(self) -> None:
        check_choice("vae_split", self.split, SPLITS)
        if self.halo_latents is not None:
            check_count("vae_halo_latents", self.halo_latents, 0)
        if self.halo_latents is not None and self.split != "halo":
            raise InputError(
                f"vae_halo_latents has no effect with vae_split={self.split!r}; "
                "set vae_split='halo', or leave it out."
            )


class Shard(NamedTuple):
    """One rank's work in one round. With no latents, the rank sits the round out."""

    latents: range
    rows: range
    origin: int = 0
    """The latent frame that this rank takes for the start of the clip."""
    kept: bool = True
    """False if it is run only to fill the convolutions' caches."""


Round = tuple[Shard, ...]


def bands_of(rows: int, speeds: Speeds) -> tuple[range, ...]:
    """Split the rows into a band for each rank. A rank that even one row would make the last gets none."""
    return split(range(rows), speeds)


def choose_split(latents: int | None, rows: int, speeds: Speeds) -> tuple[str, str]:
    """Return the best exact split, and the reason. `latents` is None for a stream of unknown length.

    `halo` is never chosen: `rows` sends next to nothing too, and repeats less work.
    """
    if (ranks := len(speeds)) == 1:
        return "off", "there is one rank"
    bands = zip(bands_of(rows, speeds), speeds, strict=True)
    by_rows = max(len(band) / speed for band, speed in bands) * max(speeds) / rows
    by_frames = -(-max(1, latents - 1) // ranks) / max(1, latents - 1) if latents else 1 / ranks
    by_frames *= max(speeds) / min(speeds)  # Each round waits for the slowest.
    shares = f"the busiest of {ranks} ranks does {by_rows:.0%} of the work by rows, {by_frames:.0%} by frames"
    if by_rows <= by_frames * _ROWS_ALLOWANCE:
        return "rows", f"{shares}, and rows need far less traffic and memory"
    return "cache", f"{shares}, as there are only {rows} latent rows"


class Schedule:
    """Assigns the latent frames of one clip to ranks, as they arrive."""

    def __init__(self, split: str, rows: int, speeds: Speeds, halo: int) -> None:
        self.split = split
        self.halo = halo if split == "halo" else 0
        self._rows = range(rows)
        self._ranks = len(speeds)
        self._bands = bands_of(rows, speeds)
        self._idle = Shard(range(0), self._rows)
        self._last = (0, 0)  # The rank that ran the latest window, and that window's origin.

    def assign(self, latents: range) -> list[Round]:
        """Return the rounds for `latents`, which follow those of the previous call."""
        if self.split == "rows":
            return [tuple(Shard(range(t, t + bool(band)), band) for band in self._bands) for t in latents]
        if self.split == "cache":
            return self._round_robin(latents)
        return self._in_windows(latents)

    def _round_robin(self, latents: range) -> list[Round]:
        sizes = [1] * len(latents)
        if latents.start == 0 and len(latents) > self._ranks and len(latents) % self._ranks == 1:
            sizes[:2] = [2]  # The first latent is a quarter of the work, and not worth a round of its own.
        sizes += [0] * (-len(sizes) % self._ranks)
        shards = [Shard(run, self._rows) for run in spans(sizes, latents.start)]
        return [tuple(shards[first : first + self._ranks]) for first in range(0, len(shards), self._ranks)]

    def _in_windows(self, latents: range) -> list[Round]:
        """Give each rank a window of frames.

        One continues where it stopped, and the others first run a halo.
        """
        first, origin = self._last
        shared = max(0, len(latents) - self.halo) if self.split == "halo" else 0
        sizes = [len(share) for share in split(range(shared), self._ranks)]
        sizes[0] += len(latents) - shared

        work: list[list[Shard]] = [[] for _ in range(self._ranks)]
        for turn, window in enumerate(spans(sizes, latents.start)):
            if window:
                rank = (first + turn) % self._ranks
                start = window.start - self.halo if turn else window.start
                origin = start if turn else origin
                run = range(start, window.stop)
                work[rank] = [Shard(range(t, t + 1), self._rows, origin, kept=t in window) for t in run]
                self._last = (rank, origin)
        return list(zip_longest(*work, fillvalue=self._idle))
