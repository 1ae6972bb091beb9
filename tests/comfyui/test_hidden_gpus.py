"""Which GPUs the nodes find, and what they say if there is only one."""

import os

from support.comfyui.graphs import Parallelized, t2v
from support.comfyui.server import Server
from support.comfyui.status import texts_of


def test_one_device_is_said_and_so_are_hidden_gpus(base, server, tmp_path, monkeypatch):
    (alone,) = texts_of(server, t2v(Parallelized(), seed=34))["WanSPParallelize"]
    assert alone == "No GPU is visible, so one device does all the work."

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: RTX 4090'\necho 'GPU 1: RTX 4090'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with Server(base) as hiding:
        (hidden,) = texts_of(hiding, t2v(Parallelized()))["WanSPParallelize"]
        assert "this machine has 2. Start ComfyUI with --cuda-device all" in hidden
        assert hidden in hiding.log
