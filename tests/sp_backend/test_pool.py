"""The launcher, with real processes."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from support.matrix import exhaustive
from support.processes import PROGRAMS, is_alive
from support.ranks import TIMEOUT, job
from testbed.waiting import eventually
from wan_sp import WanSPError
from wan_sp.sp_backend.collectives import all_gather
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import WorkerError
from wan_sp.sp_backend.pool.future import polling
from wan_sp.sp_backend.pool.host_writer import HostWriter
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.serialization import pack
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor


def run(pool, function, *args, **options):
    return pool.submit(*job(function), *args, **options).result(TIMEOUT)


def echo(worker, value):
    print("This must not reach the replies.")
    return value


def test_values_arrive_as_they_were_when_submitted(ranks):
    value = {
        "strided": torch.arange(12.0).view(3, 4).T,
        "bf16": torch.ones(2, dtype=torch.bfloat16),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
        "large": torch.arange(3_000_000),
    }
    expected = {name: x.clone() for name, x in value.items()}
    results = ranks(2).pool.submit(*job(echo), value)
    value["large"].zero_()
    torch.testing.assert_close(results.result(TIMEOUT), [expected] * 2)


def double_own_rows(worker, source, target):
    with HostWriter() as writer:
        for row in range(worker.mesh.sp.rank, len(source.tensor), 2):
            writer.write(target.tensor[row], source.tensor[row] * 2)


def test_shared_tensors_go_by_reference_and_last_as_long_as_their_call(ranks, tmp_path):
    def descriptors():
        return sum("memfd:wan-sp" in str(x.resolve()) for x in Path("/proc/self/fd").iterdir())

    pool, before = ranks(2).pool, descriptors()
    values = torch.randn(3001, 9).T
    source, target = SharedTensor.of(values, torch.bfloat16), SharedTensor(values.shape, torch.float32)
    assert sum(map(len, pack((source, target)))) < 1000
    pool.submit(*job(wait_for), tmp_path / "go")
    results = pool.submit(*job(double_own_rows), source, target)
    target.prefault()
    written = target.tensor
    del source, target
    (tmp_path / "go").touch()
    results.result(TIMEOUT)
    assert torch.equal(written, values.bfloat16().float() * 2)
    del written
    assert eventually(lambda: descriptors() == before)
    assert SharedTensor.of(torch.empty(0, 3)).tensor.shape == (0, 3)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_packed_value_in_a_cycle_is_collected_cleanly():
    cycle = pack(torch.ones(3))
    cycle.append(cycle)
    del cycle
    assert gc.collect() > 0


def wait_for(worker, file, signal_file=None):
    if signal_file:
        signal_file.touch()
    while not Path(file).exists():
        time.sleep(0.01)
    return all_gather(
        torch.tensor([torch.distributed.get_rank()]), [1] * worker.mesh.sp.size, 0, worker.mesh.sp
    )


def test_submitting_does_not_wait(ranks, tmp_path):
    pool = ranks(2).pool
    first, second = pool.submit(*job(wait_for), tmp_path / "go"), pool.submit(*job(echo), torch.zeros(10**6))
    assert not first.done()
    (tmp_path / "go").touch()
    assert second.result(TIMEOUT)[0].shape == (10**6,)
    assert first.done()


def test_a_check_ends_the_wait_but_not_the_call(ranks, tmp_path):
    results = ranks(2).pool.submit(*job(wait_for), tmp_path / "go", tmp_path / "begun")

    def check():
        if (tmp_path / "begun").exists():
            raise InterruptedError

    with polling(check), pytest.raises(InterruptedError):
        results.result()
    (tmp_path / "go").touch()
    assert results.result()[0].tolist() == [0, 1]


def test_the_cfg_groups_work_at_once_and_the_whole_goes_on_afterwards(ranks, tmp_path):
    pool, a, b = ranks(4).pool, tmp_path / "a", tmp_path / "b"
    calls = [
        pool.submit(*job(wait_for), a, b, cfg_rank=0),  # Each half waits until the other has begun.
        pool.submit(*job(wait_for), b, a, cfg_rank=1),
        pool.submit(*job(wait_for), a),
    ]
    assert [call.result(TIMEOUT)[0].tolist() for call in calls] == [[0, 1], [2, 3], [0, 1, 2, 3]]


def count(worker):
    worker.state["calls"] = worker.state.get("calls", 0) + 1
    return worker.state["calls"], len(worker.sessions)


def test_state_belongs_to_its_generation(ranks):
    pool = ranks(2).pool
    for _ in range(2):
        with pool.session():
            assert [run(pool, count)[1] for _ in range(2)] == [(1, 1), (2, 1)]
    assert [run(pool, count)[1] for _ in range(2)] == [(1, 0), (1, 0)]


def fail_on(worker, *failing):
    if worker.mesh.sp.rank in failing:
        raise ValueError("the cause")
    all_gather(torch.zeros(1), [1, 1], 0, worker.mesh.sp)


def test_a_local_error_leaves_the_workers_running(ranks):
    pool = ranks(2).pool
    pids = pool.pids
    with pytest.raises(WorkerError, match="ValueError: the cause"):
        run(pool, fail_on, 0, 1, local=True)
    assert run(pool, echo, 1) == [1, 1]
    assert pool.pids == pids


def new_list(worker):
    return []


def test_an_exception_names_its_rank_and_the_next_call_gets_fresh_workers():
    pool = Pool([CPU] * 2)
    handle = RemoteHandle(pool, *job(new_list))
    handle.built.result(TIMEOUT)
    pids, scratch = pool.pids, pool.scratch
    with pytest.raises(WorkerError, match="rank 1 raised ValueError: the cause") as raised:
        run(pool, fail_on, 1)
    assert raised.value.rank == 1
    assert "in fail_on" in raised.value.traceback
    assert not any(map(is_alive, pids))

    with pool.session():
        assert run(pool, count) == [(1, 1)] * 2
        pids = pool.pids
        os.kill(pids[0], signal.SIGTERM)
        assert eventually(lambda: not pool.pids)
        with pytest.raises(WorkerError, match="rank 0 was killed by SIGTERM"):  # Its state is gone.
            run(pool, count)

    handle.close()
    assert not any(map(is_alive, pids))
    assert not scratch.exists()
    with pytest.raises(WanSPError, match="was closed"):
        handle.submit(print)


def test_lingering_workers_serve_the_next_model_and_end_some_time_after_the_last():
    pool = Pool([CPU])
    pool.idle_timeout = 3600
    first = RemoteHandle(pool, *job(new_list))
    pids = pool.pids
    first.close()
    second = RemoteHandle(pool, *job(new_list))
    pool._close_if_empty_since(first.key)  # As its timer will.
    assert pool.pids == pids
    pool.idle_timeout = 0.1
    second.close()
    assert eventually(lambda: not any(map(is_alive, pids)))


def test_the_last_model_may_close_while_others_load():
    pool = Pool([CPU])
    first = RemoteHandle(pool, *job(new_list))
    with pool.loading():
        first.close()
        second = RemoteHandle(pool, *job(new_list))
    assert second.built.result(TIMEOUT) == [None]
    second.close()
    assert pool.pids == []


@pytest.mark.parametrize("ending", [exhaustive("exit"), "kill"])
def test_a_program_with_no_file_or_guard_takes_its_workers_with_it(tmp_path, ending):
    """As in a notebook, `__main__` has no file that a worker could import."""
    source = (PROGRAMS / "busy_pool.py").read_text()
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", source], env=environment, cwd=tmp_path, **pipes) as parent:
        pids = [int(word) for word in parent.stdout.readline().split()]
        assert len(pids) == 2
        assert all(map(is_alive, pids))
        if ending == "kill":
            parent.kill()
    assert eventually(lambda: not any(map(is_alive, pids)))
    assert list(tmp_path.glob("wan-sp-*")) == []
