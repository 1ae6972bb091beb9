"""What a pulse says of a thread that waits for its GPU, and so spins."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from wan_sp.sp_backend.health.heartbeat import Sampler


@pytest.fixture(autouse=True)
def _no_other_tests_workers(monkeypatch):
    monkeypatch.setattr(Sampler, "_have_children_run", lambda _: False)


def pulses(sampler, count):
    return [time.sleep(0.1) or sampler.take() for _ in range(count)]


def test_a_spinning_thread_moves_only_when_its_gpu_does(monkeypatch):
    cuda, has_caught_up, sampler = mock.Mock(), threading.Event(), Sampler("cuda:1")
    cuda.default_stream().record_event().synchronize = has_caught_up.wait
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)

    def watch():
        stuck = pulses(sampler, 5)[2:]
        has_caught_up.set()
        return stuck, pulses(sampler, 1)[0]

    with ThreadPoolExecutor(1) as thread:
        watched, done = thread.submit(watch), []
        watched.add_done_callback(done.append)
        while not done: pass  # fmt: skip  # noqa: E701 - on one line, as a call to CUDA would be
    stuck, afterwards = watched.result()
    assert [(x.moved, x.waits) for x in stuck] == [(False, True)] * 3
    assert stuck[0].where.startswith("waiting for its GPU in test_a_spinning")
    assert (afterwards.moved, afterwards.waits) == (True, False)
    cuda.set_device.assert_called_with("cuda:1")


@pytest.mark.gpu
def test_a_real_gpu_that_is_stuck_in_one_kernel():
    torch.cuda._sleep(10**10)  # Cycles: some seconds.
    with ThreadPoolExecutor(1) as thread:
        watched = thread.submit(pulses, Sampler("cuda:0"), 6)
        torch.cuda.synchronize()
    assert [(x.moved, x.waits) for x in watched.result()[3:]] == [(False, True)] * 3
