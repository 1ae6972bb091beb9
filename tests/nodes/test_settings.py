"""The choice of GPUs, which a ComfyUI on a CPU cannot show."""

import dataclasses

import pytest
import torch

from wan_sp import WanSPError
from wan_sp.nodes.host.settings import Settings, home_device

FIRST_GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def _three_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)


@pytest.mark.parametrize(
    ("settings", "pool", "home"),
    [
        (Settings(), "cuda:0 cuda:1 cuda:2", "cuda:0"),
        (Settings(sp_degree=2, devices=" "), "cuda:0 cuda:1", "cuda:0"),
        (Settings(devices="2,0"), "cuda:2 cuda:0", "cuda:0"),
        (Settings(devices="1,2"), "cuda:1 cuda:2", "cuda:1"),
        (Settings(devices="cpu"), "cpu", "cuda:0"),  # "Unload models" visits only GPUs.
    ],
)
def test_comfyui_is_told_of_a_gpu_that_the_model_is_on(settings, pool, home):
    devices = settings.pool_devices(FIRST_GPU)
    assert " ".join(map(str, devices)) == pool
    assert str(home_device(devices, FIRST_GPU)) == home


@pytest.mark.parametrize("pool", ["cuda:1", "cuda:2 cuda:1", "cuda:1 cuda:0"])
def test_comfyui_is_never_told_of_a_gpu_that_is_hidden_from_it(monkeypatch, pool):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert home_device([torch.device(name) for name in pool.split()], FIRST_GPU) == FIRST_GPU


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (Settings(cfg_parallel="on"), "even number of ranks, not 3"),
        (Settings(device_speeds="1,2"), "3 ranks"),
    ],
)
def test_what_does_not_suit_the_number_of_gpus_is_refused(settings, named):
    with pytest.raises(WanSPError, match=named):
        settings.pool_devices(FIRST_GPU)


def test_another_kind_of_accelerator_is_refused():
    with pytest.raises(WanSPError, match="ComfyUI runs on 'mps'"):
        Settings().pool_devices(torch.device("mps"))


def test_the_inputs_keep_the_order_and_defaults_that_saved_workflows_rely_on():
    assert list(dataclasses.asdict(Settings()).items()) == [
        ("sp_degree", 0),
        ("devices", ""),
        ("attention_backend", "auto"),
        ("compute_dtype", "auto"),
        ("weight_placement", "auto"),
        ("fp8_matmul", "auto"),
        ("cfg_parallel", "auto"),
        ("device_speeds", "auto"),
        ("fp8_exchange", False),
    ]
