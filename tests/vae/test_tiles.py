"""Dealing out tiles, against the same loop in one process."""

import pytest
import torch

from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.vae.tiles import Tile, plan_rounds, run_tiles
from wan_sp.vae.tiles_noise import Noise

WIDTHS = (9, 9, 4, 20, 9, 1, 9, 9, 4, 30, 2, 9, 9, 9, 4)
LAYERS = {
    "plain": lambda x: x.cumsum(1).T,
    "noisy": lambda x: x + torch.randn_like(x.T).T + torch.randn(x.shape[1]),
    "uniformly noisy": lambda x: x + torch.rand_like(x),
}


def inputs():
    return torch.arange(3.0 * sum(WIDTHS)).view(3, -1).split(WIDTHS, dim=1)


def joined(results):
    return torch.cat([x.flatten() for x in results])


def dealt(mesh, layer, speeds):
    """Run twice. Return each time's result and next random number, and the tiles that the second ran here."""
    group, noise, runs, calls = mesh.at_speeds(speeds).sp, Noise(mesh.device), [], []
    tiles = [Tile(lambda x: calls.append(x.shape[1]) or LAYERS[layer](x), x) for x in inputs()]
    try:
        for _ in range(2):
            calls.clear()
            torch.manual_seed(3)
            runs.append((run_tiles(tiles, joined, group, noise, lambda: None), torch.rand(1)))
    except UnsupportedError as error:
        return type(error).__name__
    return runs, calls


@pytest.mark.parametrize("layer", ["plain", "noisy"])
@pytest.mark.parametrize("speeds", [(1.0, 1.0), (1.0, 3.0, 2.0), (1.0,) * 4], ids=len)
def test_the_result_and_the_random_state_are_those_of_one_process(ranks, speeds, layer):
    torch.manual_seed(3)
    expected = joined(map(LAYERS[layer], inputs())), torch.rand(1)
    results = ranks(len(speeds)).run(dealt, layer, speeds)
    torch.testing.assert_close(results[0][0], [expected] * 2, atol=0, rtol=0)
    assert sorted(width for _, calls in results for width in calls) == sorted(WIDTHS)
    assert max(sum(calls) / x for (_, calls), x in zip(results, speeds, strict=True)) < 1.35 * sum(
        WIDTHS
    ) / sum(speeds)


def test_noise_that_cannot_be_drawn_alike_is_refused_on_every_rank(ranks):
    assert ranks(2).run(dealt, "uniformly noisy", (1.0, 1.0)) == ["UnsupportedError"] * 2


def blended_badly(mesh):
    tiles = [Tile(torch.neg, x) for x in inputs()]
    try:
        run_tiles(tiles, lambda results: next(results)[99], mesh.sp, Noise(mesh.device), lambda: None)
    except IndexError:
        return True
    return False


def test_an_error_in_blending_is_raised_once_the_ranks_have_finished(ranks):
    assert ranks(2).run(blended_badly) == [True, False]


def test_equal_tiles_take_the_smallest_rounds_that_keep_every_rank_busy():
    assert [sorted(each.values()) for each in plan_rounds((5,) * 6, (1.0, 1.0))] == [[0, 1]] * 3
    assert [sorted(each.values()) for each in plan_rounds((5,) * 6, (2.0, 1.0))] == [[0, 0, 1]] * 2
