import contextlib
import os

import pytest
import torch

from wan_sp import WanSPError
from wan_sp.sp_backend.pool import worker
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.pool.process import environment_for
from wan_sp.sp_backend.transport import prepare_nccl


@pytest.mark.parametrize(
    ("gpus", "transport", "uses_nccl", "host"),
    [
        ("ab", "auto", True, None),
        ("ab", "nccl", True, None),
        ("aa", "auto", False, None),
        ("aa", "nccl", True, "wan-sp-rank-1"),
        (["a", None], "auto", False, None),
    ],
)
def test_ranks_on_one_gpu_pose_as_hosts_only_if_nccl_is_asked_for(
    monkeypatch, gpus, transport, uses_nccl, host
):
    monkeypatch.setattr(os, "environ", {})
    assert prepare_nccl(list(gpus), 1, transport) == uses_nccl
    assert os.environ.get("NCCL_HOSTID") == host


@pytest.mark.parametrize(
    ("value", "said"), [("ncl", "WAN_SP_TRANSPORT='ncl'"), (" NCCL ", "needs ranks on GPUs")]
)
def test_a_transport_that_cannot_be_had_is_refused_before_any_worker_starts(monkeypatch, value, said):
    monkeypatch.setenv("WAN_SP_TRANSPORT", value)
    with contextlib.closing(Pool([torch.device("cpu")] * 2)) as pool:
        with pytest.raises(WanSPError, match=said):
            pool.submit(worker.nothing)
        assert pool.pids == []


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_workers_keep_the_allocators_settings_but_not_comfyuis_backend(monkeypatch, name):
    monkeypatch.setenv(name, "max_split_size_mb:64,backend:cudaMallocAsync")
    assert environment_for(2)[name] == "max_split_size_mb:64"
