"""A worker's error reaches the caller with its type and symptoms as data."""

import ctypes
import os
import signal

import pytest
import torch
import torch.distributed as dist

from support.ranks import TIMEOUT, job
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import Symptom, WorkerError
from wan_sp.sp_backend.link_check import CorruptedError
from wan_sp.sp_backend.out_of_memory import out_of_memory
from wan_sp.sp_backend.pool import symptoms
from wan_sp.sp_backend.pool.nccl_fallbacks import fallback_for
from wan_sp.sp_backend.pool.process import Process
from wan_sp.sp_backend.pool.worker import Failure


def fail(worker, how):
    class Exhausted(torch.OutOfMemoryError):
        """It cannot be pickled, and its name gives nothing away."""

    if how == "subclass":
        raise Exhausted
    if how == "wrapped":
        error = RuntimeError("The compiler failed.")
        error.inner_exception = Exhausted()
        raise error
    if how == "host":
        torch.empty(2**60, dtype=torch.uint8)
    raise ValueError("This is no OutOfMemoryError.")


def run(ranks, how):
    ranks(2).pool.submit(*job(fail), how, local=True).result(TIMEOUT)


@pytest.mark.parametrize("how", ["subclass", "wrapped"])
def test_running_out_of_gpu_memory_is_recognized_by_type(ranks, how):
    said = r"Rank 0 ran out of GPU memory; try less\."
    with pytest.raises(torch.OutOfMemoryError, match=said), out_of_memory("less"):
        run(ranks, how)


def test_a_message_that_names_another_type_is_not_mistaken_for_it(ranks):
    with pytest.raises(WorkerError) as raised, out_of_memory("less"):
        run(ranks, "words")
    assert raised.value.is_caused_by(ValueError)
    assert not raised.value.is_caused_by(RuntimeError)
    assert not raised.value.symptoms


def test_the_cpu_allocators_error_is_classified(ranks):
    with pytest.raises(WorkerError) as raised:
        run(ranks, "host")
    assert raised.value.symptoms == {Symptom.HOST_OUT_OF_MEMORY}


@pytest.fixture
def variable_for(monkeypatch):
    """The variable that the pool would set after a `WorkerError`, if any."""
    monkeypatch.delenv("NCCL_SHM_DISABLE", raising=False)
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    return lambda error: getattr(fallback_for(error, []), "variable", None)


@pytest.mark.parametrize(
    ("error", "variable"),
    [
        (dist.DistBackendError("Error while creating shared memory /dev/shm/nccl-a1"), "NCCL_SHM_DISABLE"),
        (dist.DistBackendError("Cuda failure 'peer access is not supported'"), "NCCL_P2P_DISABLE"),
        (CorruptedError(), "NCCL_P2P_DISABLE"),
        (dist.DistBackendError("invalid usage"), None),
    ],
)
def test_nccls_fallback_follows_from_the_workers_classification(variable_for, error, variable):
    assert variable_for(WorkerError("", symptoms=Failure.of(error).symptoms)) == variable


FAILED_START = "Failed to initialize NCCL communicator: unhandled system error"
"""All that torch says from 2.15."""


@pytest.mark.parametrize(
    ("said", "last_error", "variable"),
    [
        (FAILED_START, "Error while creating shared memory segment /dev/shm/nccl-a1", "NCCL_SHM_DISABLE"),
        (FAILED_START, "Cuda failure 'peer access is not supported'", "NCCL_P2P_DISABLE"),
        ("NCCL error. Last error: no /dev/shm", "no /dev/shm", "NCCL_SHM_DISABLE"),
        ("The shapes differ.", "no /dev/shm", None),
    ],
)
def test_nccl_is_asked_for_the_cause_of_its_own_errors(variable_for, monkeypatch, said, last_error, variable):
    monkeypatch.setattr(symptoms, "_last_nccl_error", lambda: last_error)
    failure = Failure.of(RuntimeError(said))
    assert variable_for(WorkerError("", symptoms=failure.symptoms)) == variable
    assert failure.cause.count(last_error) == (variable is not None)


def test_the_cause_comes_from_the_nccl_that_torch_has_loaded():
    expected = f"RuntimeError: {FAILED_START}"
    if dist.is_nccl_available():
        assert ctypes.CDLL("libnccl.so.2").ncclCommCount(None, None)  # It fails, with or without a GPU.
        expected += "\nNCCL's last error: CommCount : comm argument is NULL"
    assert Failure.of(RuntimeError(FAILED_START)).cause == expected


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("name", "variable"), [("SIGBUS", "NCCL_SHM_DISABLE"), ("SIGKILL", None)])
def test_only_a_death_by_bus_error_points_to_shared_memory(
    variable_for, tmp_path, monkeypatch, name, variable
):
    monkeypatch.chdir(tmp_path)  # For a core dump.
    process = Process(0, CPU, tmp_path, os.environ, lambda *_: None)
    os.kill(process.pid, getattr(signal, name))
    process.wait(TIMEOUT)
    process.kill()
    assert variable_for(process.exit_error("")) == variable
