"""Ctrl-Z stops all ranks, and after `fg` they finish as if nothing had happened."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.matrix import exhaustive
from support.processes import PROGRAMS, is_alive
from testbed.waiting import eventually

RUN = ["-m", "wan_sp", "run", "--sp-degree", "2", "--devices", "cpu"]
TIMEOUT = 3


@contextlib.contextmanager
def job(tmp_path, way):
    """Start busy ranks in a process group, as a shell does. Yield its leader, and all the processes."""
    words = [sys.executable, *(RUN if way == "run" else ()), PROGRAMS / "exchange_until_told.py", way]
    environment = {**os.environ, "TMPDIR": str(tmp_path), "WAN_SP_TIMEOUT": str(TIMEOUT)}
    pipes = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=tmp_path, env=environment, preexec_fn=os.setpgrp, **pipes) as leader:
        processes = [psutil.Process(leader.pid)]
        try:
            assert eventually(lambda: len(list(tmp_path.glob("began-*"))) == 2 or leader.poll() is not None)
            processes += processes[0].children(recursive=True)
            assert len(processes) == 5  # Two ranks, with a child each.
            yield leader, processes
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def are_stopped(processes):
    return {process.status() == psutil.STATUS_STOPPED for process in processes}


@pytest.mark.parametrize(
    ("way", "seconds"),
    [("run", 0), exhaustive("run", 12), exhaustive("pool", 12)],  # Beyond all that the watchdog allows.
)
def test_ctrl_z_stops_the_ranks_and_fg_resumes_them(tmp_path, way, seconds):
    with job(tmp_path, way) as (leader, processes):
        for pause in (0, seconds):
            os.killpg(leader.pid, signal.SIGTSTP)
            assert eventually(lambda: are_stopped(processes) == {True}, 20)
            time.sleep(pause)
            os.killpg(leader.pid, signal.SIGCONT)
            assert eventually(lambda: are_stopped(processes) == {False}, 20)
        time.sleep(seconds and TIMEOUT)
        (tmp_path / "enough").touch()
        errors = leader.communicate(timeout=120)[1]
        assert leader.returncode == 0, errors
    assert len(list(tmp_path.glob("ended-*"))) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "ending", [(signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)], ids=["kill", "kill -9"]
)
def test_killing_a_stopped_run_leaves_nothing_stopped(tmp_path, ending):
    with job(tmp_path, "run") as (leader, processes):
        os.killpg(leader.pid, signal.SIGTSTP)
        assert eventually(lambda: are_stopped(processes) == {True}, 20)
        for number in ending:
            os.killpg(leader.pid, number)
        assert eventually(lambda: not any(is_alive(process.pid) for process in processes), 60)
