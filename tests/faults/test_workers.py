"""Workers that die, stop, raise or wait for the wrong thing. The next call must give the right video."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch

from support.matrix import exhaustive
from support.models import assert_same, request
from support.processes import children, is_alive
from testbed.waiting import eventually
from wan_sp import WanSPError
from wan_sp.sp_backend.pool.future import polling

slow = pytest.mark.exhaustive
KILLED = "rank {} was killed by SIGKILL, most likely by the system for lack of memory"


@pytest.mark.parametrize(
    ("fault", "rank", "place", "message"),
    [
        ("kill", 1, "attention", KILLED.format(1)),
        exhaustive("kill", 0, "vae", KILLED.format(0)),
        ("raise", 1, "attention", "rank 1 raised ValueError: the first cause"),
        exhaustive("exhaust", 0, "vae", "Rank 0 ran out of GPU memory; try"),
        (
            *("stop", 1, "attention"),
            r"(?s)rank 1 is stopped.*Rank 0 was last seen waiting for other ranks.*ulysses\.py.*Rank 1",
        ),
    ],
    ids=lambda x: str(x)[:9],
)
def test_a_fault_in_a_generation(pipe, pool, plant, right_video, fault, rank, place, message):
    plant(fault, rank, place)
    pids = pool.pids
    with pytest.raises(WanSPError, match=message):
        pipe(**request())
    assert not any(map(is_alive, pids))
    assert_same(pipe(**request()).frames, right_video)


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("stray", "waiting for other ranks in .*barrier"),
        exhaustive("sleep", "asleep in .*faults.py"),
    ],
)
def test_a_deadlock_ends_at_the_timeout(pipe, plant, right_video, monkeypatch, fault, where):
    plant(fault)
    with monkeypatch.context() as patch:
        patch.setenv("WAN_SP_TIMEOUT", "3")
        with pytest.raises(WanSPError, match=r"No rank has made progress for 3 s.*WAN_SP_TIMEOUT") as raised:
            pipe(**request())
    assert raised.match(rf"Rank 0 was last seen waiting for other ranks in .*\nRank 1 was last seen {where}")
    assert_same(pipe(**request()).frames, right_video)


@slow
def test_a_slow_rank_and_an_idle_pool_outlast_the_timeout(pipe, pool, plant, right_video, monkeypatch):
    plant("toil")
    pids = pool.pids
    monkeypatch.setenv("WAN_SP_TIMEOUT", "2")
    assert_same(pipe(**request()).frames, right_video)

    def used():
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

    before = used()
    time.sleep(6)
    assert used() - before < 0.05 * 6 * len(pids)
    assert_same(pipe(**request()).frames, right_video)
    assert pool.pids == pids


@pytest.mark.parametrize("text", ["soon", "0", "nan", "1e99"])
def test_a_timeout_that_makes_no_sense_is_refused(pool, monkeypatch, text):
    monkeypatch.setenv("WAN_SP_TIMEOUT", text)
    with pytest.raises(WanSPError, match=f"WAN_SP_TIMEOUT='{text}' is not valid"):
        pool.submit(print)


@slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=lambda x: x.name)
def test_a_fault_just_before_a_generation_heals(pipe, pool, right_video, ending):
    victim = psutil.Process(pool.pids[1])
    victim.send_signal(ending)
    if ending == signal.SIGSTOP:  # Until one thread has had a core to take it on, the others still answer.
        assert eventually(lambda: victim.status() == psutil.STATUS_STOPPED)
    assert_same(pipe(**request()).frames, right_video)


@slow
def test_a_death_between_two_forwards_does_not_heal_nor_one_at_the_start(pipe, pool, right_video):
    def kill(*_):
        os.kill(pool.pids[0], signal.SIGKILL)
        assert eventually(lambda: not pool.pids)
        return {}

    with pytest.raises(WanSPError, match=KILLED.format(0)):
        pipe(**request(callback_on_step_end=kill))

    before = children()

    def kill_a_newcomer():
        assert eventually(lambda: len(pool.pids) == 2)
        os.kill(pool.pids[1], signal.SIGKILL)

    threading.Thread(target=kill_a_newcomer).start()
    with pytest.raises(WanSPError, match=KILLED.format(1)):
        pipe(**request())
    assert children() <= before
    assert_same(pipe(**request()).frames, right_video)


@slow
def test_a_death_while_loading_fails_that_load_alone(pipe, load, plant, right_video, video):
    plant("kill", 1, "loading")
    with pytest.raises(WanSPError, match=KILLED.format(1)):
        load("a14b")
    assert_same(pipe(**request()).frames, right_video)
    assert_same(load("a14b")(**request("a14b")).frames, video("a14b"))


@slow
def test_a_change_that_was_refused_after_its_caller_left_is_not_replayed(pipe, pool, right_video):
    def cancel():
        raise KeyboardInterrupt

    with polling(cancel), pytest.raises(KeyboardInterrupt):
        pipe.load_lora_weights({"no such key": torch.zeros(1)})
    assert pipe.get_active_adapters() == ["fast"]
    os.kill(pool.pids[0], signal.SIGKILL)
    assert_same(pipe(**request()).frames, right_video)
