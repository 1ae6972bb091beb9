"""A server on simulated Windows, which hides GPUs from itself. Its workers compute on the CPU."""

import psutil
import pytest

from support.comfyui.status import texts_of
from support.inert_gpus import touched_by, uuid_of
from testbed.comfyui.graphs import Ours, Parallelized, assert_same, decode, t2v
from testbed.comfyui.server import Server


@pytest.fixture
def _windows(base, server, tmp_path, monkeypatch):
    """It comes after the shared server, which is to start as usual."""
    monkeypatch.setenv("SIMULATE", "windows gpus comfyui")
    monkeypatch.setenv("SIMULATED_GPU_LOG", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def cards_of_workers(server):
    return sorted(psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in server.workers)


def video(loaders):
    return decode(loaders.vae(), t2v(loaders))


def test_one_device_is_said(server):
    (alone,) = texts_of(server, t2v(Parallelized(), seed=34))["WanSPParallelize"]
    assert alone == "No GPU is visible, so one device does all the work."
    assert alone in server.log


@pytest.mark.usefixtures("_windows")
def test_the_workers_get_the_gpus_that_comfyui_hides_and_its_process_touches_none(base, stock, tmp_path):
    ours = Parallelized(2, devices="2,1")
    with Server(base) as hiding:
        assert_same(hiding.run(video(ours)), stock(video))
        assert cards_of_workers(hiding) == [f"GPU-{uuid_of(card)}" for card in (1, 2)]
        report = texts_of(hiding, t2v(ours, seed=35))["WanSPParallelize"][-1]
        assert "1 x RTX 3060 + 1 x RTX 4090" in report
        assert touched_by(hiding.process.pid, tmp_path) == {0}


@pytest.mark.exhaustive
@pytest.mark.usefixtures("_windows")
@pytest.mark.parametrize(
    ("flags", "variable", "cause"),
    [(["--cuda-device", "0"], None, "--cuda-device asks"), ([], "0", "CUDA_VISIBLE_DEVICES=0 asks")],
)
def test_a_users_choice_of_the_first_gpu_holds(base, monkeypatch, flags, variable, cause):
    if variable:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    with Server(base, *flags) as chosen:
        texts = texts_of(chosen, t2v(Ours(0, devices="cuda")))["WanSPModelLoader"]
        assert f"Only one GPU (RTX 5090) is visible, of this machine's 3, as {cause}" in texts[0]
        assert cards_of_workers(chosen) == [f"GPU-{uuid_of(0)}"]
