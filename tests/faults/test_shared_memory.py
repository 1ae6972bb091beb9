"""The faults of workers and of a script's own ranks, with `WAN_SP_TRANSPORT=shm`."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wan_sp
from support import models
from support.matrix import exhaustive, matrix
from support.models import assert_same, request
from support.processes import is_alive
from support.rings import on_rings
from testbed import faults
from testbed.waiting import eventually
from wan_sp.sp_backend.pool import worker
from wan_sp.tools.measure.delays import delayed

SAID = {
    "kill": "rank 1 was killed by SIGKILL",
    "raise": "rank 1 raised ValueError: the first cause",
    "stray": r"(?s)No rank has made progress for 3 s.*Rank 0 was last seen waiting for other ranks.*ring\.py",
}


def end_workers(pool):
    for pid in (pids := pool.pids):
        os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not any(map(is_alive, pids)))


@matrix(fault=SAID, degree=[2, 3, 4])
def test_a_fault_is_named_and_the_next_video_is_right(
    ranks, load, video, monkeypatch, tmp_path, fault, degree
):
    pool, before = ranks(degree).pool, set(Path("/dev/shm").iterdir())
    monkeypatch.setenv("WAN_SP_TRANSPORT", "shm")
    end_workers(pool)  # Their successors take the transport.
    try:
        pipe = load(degree=degree, cfg_parallel=False, weight_placement="shard")
        pool.submit(faults.plant, (fault, 1, "attention", tmp_path / "mark"), local=True).result()
        with monkeypatch.context() as patch:
            patch.setenv("WAN_SP_TIMEOUT", "3" if fault == "stray" else "300")
            with pytest.raises(wan_sp.WanSPError, match=SAID[fault]):
                pipe(**request())
        with delayed(pool):
            assert_same(pipe(**request()).frames, video())
        assert pool.submit(worker.measure_links, 64).result()[0][0] == "shm"
        pipe.close()
    finally:
        end_workers(pool)
    assert set(Path("/dev/shm").iterdir()) <= before


@torch.no_grad()
def fail_alone(mesh):
    def fail(*_):
        raise ValueError("the first cause")

    model, outcomes = models.transformer(), []
    with wan_sp.init_mesh(devices="cpu") as plain, on_rings(plain) as own:
        wan_sp.parallelize_transformer(model, own)
        if own.sp.rank == 1:
            model.blocks[1].register_forward_pre_hook(fail)
        for _ in range(2):
            with pytest.raises((ValueError, wan_sp.WanSPError)) as raised:
                model(**models.transformer_inputs("t2v", 1, 2, 4, 6))
            outcomes.append(str(raised.value))
    return outcomes


@pytest.mark.parametrize("degree", [2, 3, exhaustive(4)])
def test_a_rank_that_fails_alone_ends_the_others_waits_with_its_cause(ranks, degree):
    outcomes = ranks(degree).run(fail_alone)
    assert outcomes[1].pop(0) == "the first cause"
    for outcome in (each for by_rank in outcomes for each in by_rank):
        assert outcome.endswith("Rank 1 raised ValueError: the first cause")


RANK = """
import os, signal, torch, wan_sp
from wan_sp.sp_backend.collectives import all_gather
group = wan_sp.init_mesh(devices="cpu").sp
print(group.transport, flush=True)
if group.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
all_gather(torch.ones(1), [1, 1], 0, group)
"""


def test_a_dead_peer_is_an_error_though_nobody_supervises():
    with socket.create_server(("127.0.0.1", 0)) as free:
        world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    environment = {**os.environ, **world, "WAN_SP_TRANSPORT": "shm"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen([sys.executable, "-c", RANK], env=environment | {"RANK": rank}, **pipes)
        for rank in "01"
    ]
    (said, errors), _ = (each.communicate(timeout=120) for each in started)
    assert said.split()[-1] == "shm"
    assert "RuntimeError: The connection to rank 1 was closed." in errors
    assert [each.returncode for each in started] == [1, -signal.SIGKILL]
