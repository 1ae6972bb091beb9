import gc
import sys
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from support.matrix import exhaustive
from wan_sp.sp_backend import partition
from wan_sp.sp_backend.attention import plan
from wan_sp.sp_backend.attention import ulysses as ulysses_module
from wan_sp.sp_backend.attention.ulysses import Ulysses
from wan_sp.sp_backend.group import Group, Transfer


def attend(query, key, value):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, key, value))).transpose(1, 2)


def ulysses_attention(qkv, tokens, group, kernel):
    ulysses = Ulysses(qkv.shape[2], tokens, group)
    query, key, value = qkv.unbind(3)
    ulysses.send_kv("value", value)
    ulysses.send_kv("key", key)
    ulysses.send_queries(query[:, piece] for piece in ulysses.pieces)
    return torch.cat(list(ulysses.attend(lambda query, key, value, tile: kernel(query, key, value))), dim=1)


def attend_over_ranks(mesh, qkv, tokens, speeds):
    own, group = qkv.split(tokens, 1)[mesh.sp.rank].requires_grad_(), mesh.at_speeds(speeds).sp
    output = ulysses_attention(own, tokens, group, attend)
    output.sin().sum().backward()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(ulysses_module, "PIECE_TOKENS", 1)
        in_pieces = ulysses_attention(own, tokens, group, attend)
    return output, in_pieces, own.grad


@pytest.mark.parametrize(
    ("heads", "tokens"),
    [
        (3, [7]),
        (40, [5, 4]),
        (3, [6, 1]),
        (2, [4, 3, 3]),
        (5, [0, 9, 2]),
        (4, [12, 11, 11, 11]),
        exhaustive(12, [3, 3, 3, 3, 3, 2, 2, 2]),
        exhaustive(1, [1, 1, 1, 0, 0, 0, 0, 0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("speeds", [(1,) * 8, (0.3, 1, 0.01, 0.7) * 2], ids=["equal", "unequal"])
def test_output_and_gradient_are_those_of_full_attention(ranks, heads, tokens, speeds):
    qkv = torch.randn(
        2, sum(tokens), heads, 3, 8, generator=torch.Generator().manual_seed(0), requires_grad=True
    )
    expected = attend(*qkv.unbind(3))
    expected.sin().sum().backward()

    results = ranks(len(tokens)).run(attend_over_ranks, qkv, tokens, speeds[: len(tokens)])
    joined = [torch.cat(parts, 1) for parts in zip(*results, strict=True)]
    torch.testing.assert_close(joined, [expected, expected, qkv.grad])


def count_transfers_in_flight(mesh):
    in_flight, seen = set(), []
    start, wait = Group.start_all_to_all, Transfer.wait

    def counted_start(*args):
        transfer = start(*args)
        in_flight.add(id(transfer))
        return transfer

    def watched_attend(*qkv):
        seen.append(len(in_flight))
        return attend(*qkv)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "start_all_to_all", counted_start)
        patch.setattr(Transfer, "wait", lambda transfer: (in_flight.remove(id(transfer)), wait(transfer)))
        ulysses_attention(torch.zeros(1, 4, 8, 3, 8), [4, 4], mesh.sp, watched_attend)
    return seen


def test_each_head_is_attended_to_while_the_next_arrives_and_the_earlier_ones_leave(ranks):
    arriving, leaving = [1, 1, 1, 0], [0, 1, 2, 3]
    assert ranks(2).run(count_transfers_in_flight)[0] == [
        a + b for a, b in zip(arriving, leaving, strict=True)
    ]


@torch.no_grad()
def last_steps(mesh):
    """Return the query rows of each of the last two kernels, each with the messages posted before it."""
    seen, posted, start = [], [], Group.start_all_to_all
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ulysses_module, "PIECE_TOKENS", 1)
        patch.setattr(Group, "start_all_to_all", lambda *args: posted.append(1) or start(*args))
        ulysses, tokens = Ulysses(4, [5, 4], mesh.sp, is_pipelined=False), 5 - mesh.sp.rank
        ulysses.send_queries([x := torch.zeros(1, tokens, 4, 8)])
        ulysses.send_kv("key", x)
        ulysses.send_kv("value", x)
        list(ulysses.attend(lambda query, key, value, tile: seen.append((tile.rows, len(posted))) or query))
    return seen[-2:], len(posted)


def test_two_ranks_end_with_their_own_queries_while_the_last_output_travels(ranks):
    first, second = range(5), range(5, 9)
    assert ranks(2).run(last_steps) == [([(second, 3), (first, 4)], 4), ([(first, 3), (second, 4)], 4)]


def count_planning_calls(mesh):
    """Count the calls of planning code in a first attention, a second, and one at other speeds."""
    files, counts = {plan.__file__, partition.__file__}, []
    plan.plan_exchange.cache_clear()
    for speeds in (1, 1), (1, 1), (1, 0.3):
        calls, group = Counter(), mesh.at_speeds(speeds).sp
        sys.setprofile(lambda frame, *_, calls=calls: calls.update([frame.f_code.co_filename]))
        try:
            ulysses_attention(torch.zeros(1, 4, 5, 3, 8), [4, 4], group, attend)
        finally:
            sys.setprofile(None)
        counts.append(sum(calls[file] for file in files))
    return counts


def test_a_warm_call_plans_nothing(ranks):
    for cold, warm, at_other_speeds in ranks(2).run(count_planning_calls):
        assert warm == 0 < min(cold, at_other_speeds)


def test_cached_plans_are_few_and_keep_no_group_or_tensor_alive():
    group, qkv = Group(torch.device("cpu")), torch.zeros(1, 4, 2, 3, 8)
    ulysses_attention(qkv, [4], group, attend)
    held = weakref.ref(group), weakref.ref(qkv)
    del group, qkv
    gc.collect()
    assert [x() for x in held] == [None, None]
    for tokens in range(1, 2 * plan.MAX_CACHED_PLANS):
        Ulysses(2, [tokens], Group(torch.device("cpu")))
    assert plan.plan_exchange.cache_info().currsize == plan.MAX_CACHED_PLANS
