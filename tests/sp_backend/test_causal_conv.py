"""Seeded random stacks of convolutions, cut at random, against the plain stack on the whole video."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from wan_sp.sp_backend.causal_conv import CausalCache
from wan_sp.sp_backend.partition import spans, within

SEEDS = range(60)


def random_case(seed, degree):
    """Layers, a video, and how many frames each rank owns in each round."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    convs = [
        nn.Conv3d(
            2,
            2,
            kernel_size=(chance.randint(1, 5), 3, 1),
            stride=(chance.choice([1, 1, 2, 3]), chance.randint(1, 2), 1),
            dilation=(chance.randint(1, 3), 1, 1),
            padding=(0, 1, 0),
        )
        for _ in range(chance.randint(1, 3))
    ]
    rounds = [[chance.choice([0, 1, 1, 2, 7]) for _ in range(degree)] for _ in range(chance.randint(1, 4))]
    rounds[-1][-1] += 1
    video = torch.randn(chance.randint(1, 2), 2, sum(map(sum, rounds)), 5, 2)
    return convs, video, rounds


def context_of(conv):
    return (conv.kernel_size[0] - 1) * conv.dilation[0]


def convolve_shard(conv, cache, shard, owned, group):
    """Return this rank's output frames, and which output frames each rank owns."""
    window = cache.fill(F.pad(shard, (0, 0, 0, 0, cache.context, 0)), owned, group)
    outputs = [cache.outputs(frames) for frames in owned]
    if outputs[group.rank]:
        return conv(window), outputs
    # torch refuses an empty video, so convolve a blank one for the shape.
    blank = shard.new_zeros(*shard.shape[:2], cache.context + 1, *shard.shape[3:])
    return conv(blank)[:, :, :0], outputs


def run_sharded(mesh):
    results = []
    for seed in SEEDS:
        convs, video, rounds = random_case(seed, mesh.sp.size)
        caches = [CausalCache(context_of(conv), conv.stride[0]) for conv in convs]
        outputs, start = [], 0
        for counts in rounds:
            owned = spans(counts, start)
            x, start = video[:, :, within(owned[mesh.sp.rank])], owned[-1].stop
            for conv, cache in zip(convs, caches, strict=True):
                with torch.no_grad():
                    x, owned = convolve_shard(conv, cache, x, owned, mesh.sp)
            outputs.append(x)
        results.append(outputs)
    return results


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
def test_any_causal_stack_equals_the_plain_one(ranks, degree):
    by_rank = ranks(degree).run(run_sharded)
    for seed in SEEDS:
        convs, x, rounds = random_case(seed, degree)
        for conv in convs:
            x = conv(F.pad(x, (0, 0, 0, 0, context_of(conv), 0)))
        ours = torch.cat([results[seed][turn] for turn in range(len(rounds)) for results in by_rank], 2)
        torch.testing.assert_close(ours, x, msg=lambda text, seed=seed: f"seed {seed}: {text}")
