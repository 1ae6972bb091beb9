"""What a heartbeat says of a thread that waits for its GPU, and so spins, or for other ranks."""

import importlib.util
import os
import shutil
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from testbed.waiting import eventually
from wan_sp.sp_backend import group
from wan_sp.sp_backend.health.heartbeat import StackSampler, waits_for_peers
from wan_sp.sp_backend.launch.supervisor import first_cause, note_error


@pytest.fixture(autouse=True)
def _no_other_tests_workers(monkeypatch):
    monkeypatch.setattr(StackSampler, "_have_children_run", lambda _: False)


def heartbeats(sampler, count):
    return [time.sleep(0.1) or sampler.take() for _ in range(count)]


def test_a_spinning_thread_moves_only_when_its_gpu_does(monkeypatch):
    cuda, has_caught_up, sampler = mock.Mock(), threading.Event(), StackSampler("cuda:1")
    cuda.default_stream().record_event().synchronize = has_caught_up.wait
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)

    def watch():
        assert eventually(lambda: sampler.take().waits)
        stuck = heartbeats(sampler, 3)
        has_caught_up.set()
        sampler._probe.join()
        return stuck, heartbeats(sampler, 1)[0]

    with ThreadPoolExecutor(1) as thread:
        watched, done = thread.submit(watch), []
        watched.add_done_callback(done.append)
        while not done: pass  # fmt: skip  # noqa: E701 - on one line, as a call to CUDA would be
    stuck, afterwards = watched.result()
    assert [(x.moved, x.waits) for x in stuck] == [(False, True)] * 3
    assert stuck[0].where.startswith("waiting for its GPU in test_a_spinning")
    assert (afterwards.moved, afterwards.waits) == (True, False)
    cuda.set_device.assert_called_with("cuda:1")


@pytest.fixture
def wait_in_moved_group(tmp_path, monkeypatch):
    """Call a function as the wait for a transfer, in a copy of the group's module under another name."""
    spec = importlib.util.spec_from_file_location("moved", shutil.copy(group.__file__, tmp_path / "moved.py"))
    moved = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "moved", moved)
    spec.loader.exec_module(moved)
    return lambda wait: moved.Transfer(moved.Group(torch.device("cpu")), [SimpleNamespace(wait=wait)]).wait()


def test_a_wait_for_peers_is_recognized_wherever_its_file_is(wait_in_moved_group):
    sampler, taken = StackSampler("cpu"), []

    def sample_twice():
        taken.extend([sampler.take(), sampler.take()])

    wait_in_moved_group(sample_twice)
    assert [(x.moved, x.waits) for x in taken] == [(True, True), (False, True)]
    assert not sampler.take().waits


def test_a_users_own_call_to_torch_distributed_counts_as_waiting():
    with pytest.raises(ValueError, match="process group") as raised:
        torch.distributed.get_world_size()
    own, *torchs = (frame for frame, _ in traceback.walk_tb(raised.tb))
    assert not waits_for_peers(own)
    assert any(map(waits_for_peers, torchs))


@pytest.mark.parametrize("is_in_transfer", [True, False])
def test_only_an_error_within_a_transfer_is_a_secondary_failure(
    wait_in_moved_group, tmp_path, is_in_transfer
):
    def fail():
        raise RuntimeError("Connection closed by peer")

    with pytest.raises(RuntimeError) as raised:
        wait_in_moved_group(fail) if is_in_transfer else fail()
    note_error(tmp_path, raised.value)
    failure = SimpleNamespace(pid=os.getpid(), exitcode=1, timestamp=0)
    assert first_cause(tmp_path, {0: failure}).is_secondary == is_in_transfer


@pytest.mark.gpu
def test_a_real_gpu_that_is_stuck_in_one_kernel():
    torch.cuda._sleep(10**10)  # Cycles: some seconds.
    with ThreadPoolExecutor(1) as thread:
        watched = thread.submit(heartbeats, StackSampler("cuda:0"), 6)
        torch.cuda.synchronize()
    assert [(x.moved, x.waits) for x in watched.result()[3:]] == [(False, True)] * 3
