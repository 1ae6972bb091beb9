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


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 16), st.integers(1, 8))
def test_each_rank_attends_to_one_equal_run_of_heads_and_rows(heads, tokens, ranks, groups):
    stages = attention_stages(heads, tokens, ranks, groups)
    runs = [
        sorted(
            head * tokens + row for stage in stages for head in stage[rank].heads for row in stage[rank].rows
        )
        for rank in range(ranks)
    ]
    assert [cell for run in runs for cell in run] == list(range(heads * tokens))
    assert max(map(len, runs)) - min(map(len, runs)) <= 1
    assert len(stages) <= groups + 2


def test_twelve_heads_on_eight_ranks_share_every_third_head():
    whole, part = attention_stages(12, 100, 8, 8)
    assert whole[:2] == (Tile(range(1), range(100)), Tile(range(2, 3), range(100)))
    assert part[:2] == (Tile(range(1, 2), range(50)), Tile(range(1, 2), range(50, 100)))
