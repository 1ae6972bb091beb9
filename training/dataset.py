"""The endless sequence of training examples.

Each depends only on the seed and its position, and with buckets on how many clips a step sees. So the ranks
of a group agree without communicating, replicas differ, and a run resumes from one number, on any ranks.
"""

from collections import defaultdict
from functools import lru_cache

import torch

from wan_sp.pipelines.causal.sampler import shifted
from wan_sp.sp_backend.group import Group
from wan_sp.training.data.buckets import grouped_order
from wan_sp.training.latent_cache import LatentCache
from wan_sp.training.loss import Example
from wan_sp.training.plan import Plan
from wan_sp.training.trainer import seeded
from wan_sp.vae.state import frames_of


class Dataset:
    def __init__(self, plan: Plan, cache: LatentCache) -> None:
        self._plan, self._cache = plan, cache
        self._config, self._objective = plan.spec.config, plan.spec.objective
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def batches_of_step(self, position: int, replicas: Group) -> list[list[Example]]:
        """Return this replica's micro-batches for the step that starts at `position`.

        One that would hold clips of several buckets is split, so replicas may differ in how many they have.
        """
        size, batches = self._config.batch_size, defaultdict(list)
        for turn in range(self._config.accumulation):
            start = position + (turn * replicas.size + replicas.rank) * size
            for example in map(self.example_at, range(start, start + size)):
                batches[turn, example.latents.shape if self._config.buckets else None].append(example)
        return list(batches.values())

    def example_at(self, position: int) -> Example:
        config, objective, cache = self._config, self._objective, self._cache
        epoch, place = divmod(position, len(self._plan.clips))
        clip = self._plan.clips[self._order(epoch)[place]]
        stored, generator = cache.clip(clip.file), seeded(config.seed, "example", position)
        frames = stored["latents"].shape[1]
        starts = range(0, frames, objective.block_frames or frames)

        dropout, *draws = torch.rand(
            1 + len(starts), generator=generator, dtype=torch.float64, device="cpu"
        ).tolist()
        low, high = (shifted(level, 1 / objective.shift) for level in objective.levels)
        levels = [shifted(low + (high - low) * draw, objective.shift) for draw in draws]
        noise = torch.randn(stored["latents"].shape, generator=generator, device="cpu")

        # A block takes the caption that holds at its first frame.
        captions = {0: ""} if dropout < config.caption_dropout else clip.captions
        firsts = (frames_of(range(start, start + 1), 4).start for start in starts)
        by_block = [captions[max(start for start in captions if start <= first)] for first in firsts]
        texts = {
            block: cache.text(x) for block, x in enumerate(by_block) if not block or x != by_block[block - 1]
        }
        return Example(noise=noise, levels=levels, texts=texts, **stored)

    def _shuffle(self, epoch: int) -> list[int]:
        clips, per_step = self._plan.clips, self._plan.per_step
        generator = seeded(self._config.seed, "order", epoch)
        if not self._config.buckets:
            return torch.randperm(len(clips), generator=generator, device="cpu").tolist()
        owed = -epoch * len(clips) % per_step
        return grouped_order([(x.size, x.frames) for x in clips], per_step, owed, generator)
