import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wan_sp.sp_backend.partition import Tile, attention_stages, overlap, split, within

ranges = st.builds(range, st.integers(-5, 20), st.integers(-5, 20))


@given(ranges, st.integers(1, 9))
def test_shares_cover_the_whole_in_order_and_differ_by_one_at_most(whole, parts):
    shares = split(whole, parts)
    assert len(shares) == parts
    assert [index for share in shares for index in share] == list(whole)
    assert 0 <= len(shares[0]) - len(shares[-1]) <= 1


@given(ranges, ranges)
def test_overlap_is_the_intersection(a, b):
    common = overlap(a, b)
    assert list(common) == [index for index in a if index in b]
    assert list(a)[within(common, a.start)] == list(common)


speeds = st.lists(st.sampled_from([0.05, 0.3, 0.5, 0.7, 1.0, 3.0]), min_size=1, max_size=8).map(tuple)


@given(st.integers(0, 12), speeds.filter(lambda x: len(x) <= 3))
def test_no_other_shares_finish_sooner(total, speeds):
    def finish(sizes):
        return max(size / speed for size, speed in zip(sizes, speeds, strict=True))

    shares = split(range(total), speeds)
    assert [index for share in shares for index in share] == list(range(total))
    others = (x for x in itertools.product(range(total + 1), repeat=len(speeds)) if sum(x) == total)
    assert finish(map(len, shares)) == pytest.approx(min(map(finish, others)))


@given(st.integers(1, 40), st.integers(1, 50), speeds, st.integers(1, 8))
def test_each_rank_attends_to_one_run_of_heads_and_rows_as_long_as_it_is_fast(heads, tokens, speeds, groups):
    stages, _ = attention_stages(heads, tokens, speeds, groups)
    runs = [
        sorted(
            head * tokens + row for stage in stages for head in stage[rank].heads for row in stage[rank].rows
        )
        for rank in range(len(speeds))
    ]
    assert [cell for run in runs for cell in run] == list(range(heads * tokens))
    for run, speed in zip(runs, speeds, strict=True):
        assert len(run) / speed <= (heads * tokens + len(speeds)) / sum(speeds) + 1e-9
    assert len(stages) <= groups + 2


def test_twelve_heads_on_eight_ranks_share_every_third_head():
    (whole, part), prefetch_depth = attention_stages(12, 100, (1,) * 8, 8)
    assert whole[:2] == (Tile(range(1), range(100)), Tile(range(2, 3), range(100)))
    assert part[:2] == (Tile(range(1, 2), range(50)), Tile(range(1, 2), range(50, 100)))
    assert prefetch_depth == 1


def test_a_rank_at_half_speed_takes_a_head_at_every_second_stage():
    stages, prefetch_depth = attention_stages(12, 100, (1, 0.5), 8)
    assert [[len(tile.heads) for tile in stage] for stage in stages] == [[1, 1], [1, 0]] * 4
    assert prefetch_depth >= 2
