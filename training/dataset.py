"""The endless sequence of training examples.

Each depends only on the seed and its position. So the ranks of a group agree without communicating, replicas
differ, and a run resumes from one number, on any ranks.
"""

from functools import lru_cache

import torch

from wan_sp.models.vae.geometry import frames_of
from wan_sp.pipelines.causal.sampler import shifted
from wan_sp.sp_backend.group import Group
from wan_sp.training.latent_cache import LatentCache
from wan_sp.training.loss import Example
from wan_sp.training.run_spec import RunSpec
from wan_sp.training.trainer import seeded


def batches_of_step(spec: RunSpec, cache: LatentCache, position: int, replicas: Group) -> list[list[Example]]:
    """Return this replica's micro-batches for the step that starts at `position`."""
    size, micro_batches = spec.config.batch_size, range(spec.config.accumulation)
    starts = (position + (index * replicas.size + replicas.rank) * size for index in micro_batches)
    return [[example_at(spec, cache, place) for place in range(start, start + size)] for start in starts]


def example_at(spec: RunSpec, cache: LatentCache, position: int) -> Example:
    config, objective = spec.config, spec.objective
    epoch, place = divmod(position, len(spec.clips))
    clip = spec.clips[_order(config.seed, epoch, len(spec.clips))[place]]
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


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, clips: int) -> list[int]:
    return torch.randperm(clips, generator=seeded(seed, "order", epoch), device="cpu").tolist()
