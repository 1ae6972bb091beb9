"""The watchdog's verdicts, tick by tick and with no clock. `tests/faults` has real ranks in each fault."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from testbed.waiting import eventually
from wan_sp.sp_backend.errors import WorkerError
from wan_sp.sp_backend.health.heartbeat import Heartbeat
from wan_sp.sp_backend.health.watchdog import Watchdog, cause_of_death
from wan_sp.sp_backend.launch import supervisor

TIMEOUT = 5
WAITING = Heartbeat(moved=False, waits=True, where="waiting for other ranks in all_to_all")
EXCHANGING = WAITING._replace(moved=True)
ASLEEP = Heartbeat(moved=False, waits=False, where="asleep in read")
RUNNING = Heartbeat(moved=True, waits=False, where="running in forward")


def tick(watchdog, count, pids=None, timeout=TIMEOUT):
    for _ in range(count):
        watchdog.tick(pids or {}, timeout)


@pytest.fixture
def process():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        yield psutil.Process(child.pid)
        child.kill()


def set_stopped(process, is_stopped):
    process.suspend() if is_stopped else process.resume()
    assert eventually(lambda: (process.status() == psutil.STATUS_STOPPED) == is_stopped)


@pytest.mark.parametrize(("second", "blamed"), [(WAITING, None), (ASLEEP, 1)])
def test_no_progress_for_the_timeout_is_a_deadlock_blamed_on_a_rank_that_does_not_wait(second, blamed):
    watchdog = Watchdog()
    watchdog.heartbeats = {0: WAITING, 1: second}
    tick(watchdog, TIMEOUT)
    with pytest.raises(WorkerError, match=r"No rank has made progress for 5 s.*WAN_SP_TIMEOUT") as raised:
        tick(watchdog, 1)
    assert raised.value.rank == blamed
    assert raised.match(f"Rank 0 was last seen {WAITING.where}.\nRank 1 was last seen {second.where}.")


def test_progress_starts_the_timeout_again():
    watchdog = Watchdog()
    for _ in range(3):
        watchdog.note_progress()
        tick(watchdog, TIMEOUT)
    with pytest.raises(WorkerError, match="No rank has made progress"):
        tick(watchdog, 1)


@pytest.mark.parametrize("timeout", [2, 300])
def test_a_stopped_rank_is_named_after_ten_ticks_in_a_row_whatever_the_timeout(process, timeout):
    watchdog, pids = Watchdog(), {3: process.pid}
    set_stopped(process, True)
    tick(watchdog, 9, pids, timeout)
    set_stopped(process, False)  # As after a profiler's sample.
    watchdog.note_progress()
    tick(watchdog, 1, pids, timeout)
    set_stopped(process, True)
    tick(watchdog, 9, pids, timeout)
    with pytest.raises(WorkerError, match="rank 3 is stopped") as raised:
        tick(watchdog, 1, pids, timeout)
    assert raised.value.rank == 3
    assert raised.match("Rank 3 had not been seen at work")


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (None, "stopped answering"),
        (3, "ended with status 3"),
        (-signal.SIGKILL, "killed by SIGKILL, most likely by the system for lack of memory"),
        (-signal.SIGBUS, "killed by SIGBUS, most likely as a model file was cut short"),
        (-signal.SIGHUP, "killed by SIGHUP, for no known reason"),
        (-200, "killed by signal 200"),
    ],
)
def test_an_exit_status_is_given_its_likely_cause(status, said):
    assert said in cause_of_death(status)


@pytest.mark.parametrize(
    ("heartbeats", "are_fresh", "is_deadlock"),
    [
        ([WAITING, WAITING], True, True),
        ([WAITING, RUNNING], False, True),  # Its host has gone silent.
        ([WAITING, RUNNING], True, False),
        ([WAITING, EXCHANGING], True, False),
        ([WAITING, ASLEEP], True, False),  # A script may sleep.
        ([ASLEEP, ASLEEP], False, False),
    ],
)
def test_under_torchrun_a_deadlock_is_every_rank_waiting(
    monkeypatch, process, heartbeats, are_fresh, is_deadlock
):
    def read_heartbeats(self, _):
        self._watchdog.heartbeats = dict(enumerate(heartbeats))
        return heartbeats * are_fresh

    killed, is_over = [], iter([False] * (TIMEOUT + 2) + [True])
    monkeypatch.setenv("WAN_SP_TIMEOUT", str(TIMEOUT))
    monkeypatch.setattr(supervisor, "_ranks_started_here", lambda: {process: {"RANK": "0"}})
    monkeypatch.setattr(supervisor, "kill_ranks", lambda: killed.append(True))
    monkeypatch.setattr(supervisor.Supervisor, "_read_heartbeats", read_heartbeats)
    watcher = supervisor.Supervisor()
    watcher._watch(SimpleNamespace(wait=lambda _: next(is_over)))
    assert (watcher.failure is not None, any(killed)) == (is_deadlock, is_deadlock)
