"""The checker under which all ranks run can fail."""

import json

import pytest
import torch
import torch.distributed as dist

from support import nccl_rules


def break_a_rule(mesh, how):
    group, peer, x = mesh.sp.device_group, 1 - mesh.sp.rank, torch.zeros(4, dtype=torch.uint8)
    try:
        if how == "not contiguous":
            dist.all_to_all_single(x[:2], x[::2], [1, 1], [1, 1], group=group, async_op=True)
        elif how == "no tags":
            dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer, group, tag=1)])
        elif how == "outside a batch":
            dist.isend(x, peer, group)
        elif how == "on a data group":
            dist.broadcast_object_list([None], 0, group)
        elif how == "a pickle":
            dist.all_gather_object([None, None], 7, mesh.sp.cpu_group)
        elif how == "changed while":
            transfer = mesh.sp.start_all_to_all(x, [2, 2], torch.empty_like(x), [2, 2])
            x += 1
            transfer.wait()
    except AssertionError as error:
        return str(error)
    return "it passed"


@pytest.mark.parametrize(
    "how", ["not contiguous", "no tags", "outside a batch", "on a data group", "a pickle", "changed while"]
)
def test_a_broken_rule_is_raised_and_logged(ranks, referee, how):
    for found in (ranks(2).run(break_a_rule, how), referee.violations()):
        assert [how in line for line in found] == [True, True]


def drop_a_transfer(mesh):
    transfer = mesh.sp.start_all_to_all(torch.ones(2), [1, 1], torch.zeros(2), [1, 1])
    for work in transfer.works[0].works:  # Behind the checker's back, so that the ranks stay in step.
        work.wait()


def test_a_transfer_that_is_dropped_is_logged(ranks, referee):
    ranks(2).run(drop_a_transfer)
    assert ["never waited on" in line for line in referee.violations()] == [True, True]


def read_before_waiting(mesh):
    received = torch.zeros(2)
    transfer = mesh.sp.start_all_to_all(torch.ones(2), [1, 1], received, [1, 1])
    mesh.sp.barrier()
    early = received.clone()
    transfer.wait()
    return early.isnan().all().item(), received.tolist()


def test_a_result_is_there_only_after_the_wait(ranks):
    assert ranks(2).run(read_before_waiting)[0] == (True, [1.0, 1.0])


def log_of(rank, calls):
    return "".join(json.dumps({"call": call, "sizes": {1 - rank: sizes}}) + "\n" for call, *sizes in calls)


@pytest.mark.parametrize(
    ("second", "faults"),
    [([("a", 2, 1), ("b", 3, 3)], 0), ([("b", 3, 3), ("a", 2, 1)], 1), ([("a", 1, 2), ("b", 3, 3)], 1)],
    ids=["sound", "order", "size"],
)
def test_ranks_must_agree_on_order_and_size(tmp_path, second, faults):
    for rank, calls in enumerate([[("a", 1, 2), ("b", 3, 3)], second]):
        (tmp_path / f"world.{rank}").write_text(log_of(rank, calls))
    assert len(nccl_rules.Referee(tmp_path).violations()) == faults


@pytest.mark.parametrize(("late", "faults"), [("a", 0), ("c", 1)])
@pytest.mark.parametrize("written", [0, 9])
def test_a_rank_may_log_a_call_after_its_peers_was_read(tmp_path, late, faults, written):
    referee = nccl_rules.Referee(tmp_path)
    logs = log_of(0, [("a", 1, 1), ("b", 1, 1)]), log_of(1, [(late, 1, 1), ("b", 1, 1)])
    (tmp_path / "world.0").write_text(log_of(0, [("a", 1, 1)]))
    (tmp_path / "world.1").write_text(logs[1][:written])
    assert referee.violations() == []
    for rank, log in enumerate(logs):
        (tmp_path / f"world.{rank}").write_text(log)
    assert len(referee.violations()) == faults


@pytest.mark.parametrize("look", ["violations", "forgive"])
def test_a_call_that_is_never_answered_does_not_count_against_later_ones(tmp_path, look):
    referee = nccl_rules.Referee(tmp_path)
    calls = [[("lost", 1, 1)], []] if look == "forgive" else [[("lost", 1, 1), ("a", 1, 1)], [("a", 1, 1)]]
    for later, check in (([], getattr(referee, look)), ([("b", 1, 1)], referee.violations)):
        for rank, own in enumerate(calls):
            (tmp_path / f"world.{rank}").write_text(log_of(rank, own + later))
        found = check()
    assert found == []
