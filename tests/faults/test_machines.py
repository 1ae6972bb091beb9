"""Machines with broken links, small disks and other programs on them."""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from support import models
from support.processes import PROGRAMS, is_alive, listening, python
from testbed.waiting import eventually
from wan_sp.cli.main import main
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.pool import worker
from wan_sp.sp_backend.pool.pool import Pool

slow = pytest.mark.exhaustive


@slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("hang", "did not reach each other in 5 s. wan-sp is starting them again with peer-to-peer"),
        ("corrupt", "Other bytes arrived than rank"),
        ("shm", "again with shared memory off"),
    ],
)
def test_a_start_that_fails_as_nccl_does_is_tried_another_way(monkeypatch, caplog, fault, said):
    monkeypatch.setenv("BROKEN_LINK", fault)
    monkeypatch.setenv("WAN_SP_TIMEOUT", "5")
    with contextlib.closing(Pool([CPU] * 2)) as pool, caplog.at_level(logging.WARNING):
        assert pool.submit(worker.measure_links, 64).result()[0][0] == "gloo"
        os.kill(pool.pids[0], signal.SIGKILL)
        assert pool.submit(worker.measure_links, 64).result()[0][0] == "gloo"
    (message,) = caplog.messages  # Their successors took the way that had worked.
    assert said in message


@slow
def test_a_longer_timeout_gives_a_slow_start_more_time(monkeypatch, caplog):
    monkeypatch.setattr("wan_sp.sp_backend.pool.worker_group._LINK_CHECK_SECONDS", 1.0)
    monkeypatch.setenv("BROKEN_LINK", "hang")
    monkeypatch.setenv("WAN_SP_TIMEOUT", "20")
    with contextlib.closing(Pool([CPU] * 2)) as pool, caplog.at_level(logging.WARNING):
        pool.submit(worker.measure_links, 64).result()
    assert "did not reach each other in 4 s" in caplog.text


@slow
def test_a_slow_start_does_not_use_up_the_time_of_the_link_check(monkeypatch, caplog):
    monkeypatch.setattr("wan_sp.sp_backend.pool.worker_group._LINK_CHECK_SECONDS", 4.0)
    monkeypatch.setattr("wan_sp.sp_backend.pool.worker_group._LINK_CHECK_SHARE", 0.0)
    monkeypatch.setenv("BROKEN_LINK", "slow start")  # Three groups take six seconds.
    with contextlib.closing(Pool([CPU] * 2)) as pool, caplog.at_level(logging.WARNING):
        pool.submit(worker.measure_links, 64).result()
    assert caplog.messages == []


def test_the_doctor_tries_the_links(capsys):
    assert main(["doctor", "--sp-degree", "2", "--devices", "cpu"]) == 0
    report = capsys.readouterr().out
    for words in ("ok   diffusers 0.", "2 rank(s)", "/dev/shm", "talk over gloo", "No check failed."):
        assert words in report
    assert report.count("the right bytes, at") == 3
    assert re.search(r"Transports: (shm|gloo) [\d.]+ GB/s, (shm|gloo) [\d.]+ GB/s. The fastest is \1", report)


@slow
def test_the_doctor_gives_up_on_links_that_hang_whatever_is_tried(monkeypatch, capsys):
    monkeypatch.setenv("BROKEN_LINK", "dead")
    monkeypatch.setenv("WAN_SP_TIMEOUT", "4")
    assert main(["doctor", "--sp-degree", "2", "--devices", "cpu"]) == 1
    report = capsys.readouterr()
    assert "FAIL The workers did not reach each other in 4 s" in report.out
    assert "Rank 1 was last seen waiting for other ranks in all_to_all_single" in report.out
    assert "A check failed, under 'Links'" in report.err


def test_the_doctor_names_a_library_that_is_too_old(monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.9" if name == "torch" else "99")
    assert main(["doctor"]) == 1
    assert "FAIL torch 0.9 < 2.10" in capsys.readouterr().out


def can_mount():
    words = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/dev/shm"]
    return sys.platform == "linux" and subprocess.run(words, capture_output=True, check=False).returncode == 0


@slow
def test_little_shared_memory_full_disks_and_requests_that_are_far_too_large(folder, tmp_path):
    if not can_mount():
        pytest.skip("needs a mount namespace")
    program = [sys.executable, PROGRAMS / "in_tight_quarters.py", folder()]
    command = ["unshare", "--map-root-user", "--mount", *program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)
    assert done.stdout.endswith("passed\n"), done.stderr


@pytest.mark.parametrize(("before", "after"), [("20KB", "1GB"), ("1GB", "20KB"), ("20KB", "40KB")])
def test_saving_over_other_shards_leaves_none_of_them(load, tmp_path, before, after):
    models.transformer(seed=1).save_pretrained(tmp_path, max_shard_size=before)
    models.transformer(seed=1).save_pretrained(tmp_path, max_shard_size=before, variant="fp16")
    models.transformer().save_pretrained(tmp_path / "fresh", max_shard_size=after)
    kept = {file.name for file in tmp_path.glob("*fp16*")}
    load().transformer.save_pretrained(tmp_path, max_shard_size=after)
    expected = {file.name for file in (tmp_path / "fresh").iterdir()}
    assert {file.name for file in tmp_path.iterdir()} == expected | kept | {"fresh"}


@contextlib.contextmanager
def busy_program(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "no such interface"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, PROGRAMS / "busy_pool.py"], env=environment, **pipes) as program:
        yield program, [int(word) for word in program.stdout.readline().split()]


@slow
def test_two_programs_keep_to_loopback_and_leave_nothing_however_they_end(tmp_path):
    with busy_program(tmp_path) as (first, its_workers), busy_program(tmp_path) as (second, others):
        assert listening([first.pid, second.pid]) == set()
        assert listening(its_workers + others) == {"127.0.0.1"}
        assert [file.stat().st_mode & 0o777 for file in tmp_path.glob("wan-sp-*")] == [0o700] * 2

        for pid in its_workers:
            psutil.Process(pid).suspend()
        first.kill()
        assert eventually(lambda: not any(map(is_alive, its_workers)))
        assert all(map(is_alive, others))

        for send in (psutil.Process.suspend, psutil.Process.kill):  # Nobody is left to clear up.
            for pid in (*others, second.pid):
                with contextlib.suppress(psutil.NoSuchProcess):
                    send(psutil.Process(pid))
    assert len(list(tmp_path.glob("wan-sp-*"))) == 1
    (tmp_path / "wan-sp-of-the-user").mkdir()
    sweep = "from wan_sp.sp_backend.tempdir import ScratchDir; ScratchDir.temporary().close()"
    python("-c", sweep, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert [file.name for file in tmp_path.glob("wan-sp-*")] == ["wan-sp-of-the-user"]
