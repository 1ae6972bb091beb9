import pytest
import torch

from wan_sp import WanSPError
from wan_sp.sp_backend.devices import resolve_devices


@pytest.fixture
def resolve(monkeypatch):
    def resolve(gpus, ranks, devices):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return " ".join(map(str, resolve_devices(ranks, devices)))

    return resolve


@pytest.mark.parametrize(
    ("gpus", "ranks", "devices", "expected"),
    [
        (0, None, None, "cpu"),
        (0, 3, None, "cpu cpu cpu"),
        (0, None, ["cpu", "cpu"], "cpu cpu"),
        (3, None, None, "cuda:0 cuda:1 cuda:2"),
        (3, 2, "cuda", "cuda:0 cuda:1"),
        (3, 2, "cpu", "cpu cpu"),
        (3, None, "2, cuda:0", "cuda:2 cuda:0"),
        (3, None, [1, torch.device("cuda:2")], "cuda:1 cuda:2"),
        (3, None, 1, "cuda:1"),
        (1, 2, ["cuda:0", "cuda:0"], "cuda:0 cuda:0"),
    ],
)
def test_each_rank_gets_a_device(resolve, gpus, ranks, devices, expected):
    assert resolve(gpus, ranks, devices) == expected


@pytest.mark.parametrize(
    ("gpus", "ranks", "devices", "message"),
    [
        (2, 4, None, "4 ranks need 4 GPUs, but PyTorch sees 2; lower sp_degree"),
        (0, 2, "cuda", "PyTorch sees none; install"),
        (2, None, "cuda:0,cuda:2", "'cuda:2' is not one of the 2 visible GPUs; choose"),
        (2, None, "cuda:256", "not known; use"),
        (2, None, "gpu0", "'gpu0' is not known; use"),
        (2, None, [-1], "not known; use"),
        (2, None, "cpu,cuda:0", "mixes CPUs and GPUs"),
        (2, 3, "0,1", "3 ranks but devices names 2"),
        (2, None, [], "empty"),
        (0, 100_000, None, "too many for this machine's CPU; lower sp_degree"),
        (2, 0, None, "sp_degree=0 is not valid"),
        (2, "2", None, "sp_degree='2' is not valid"),
        (2, True, None, "sp_degree=True is not valid"),
    ],
)
def test_a_bad_choice_is_named(resolve, gpus, ranks, devices, message):
    with pytest.raises(WanSPError, match=message):
        resolve(gpus, ranks, devices)
