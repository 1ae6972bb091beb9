"""Which GPUs the nodes give to the workers, after each way to start ComfyUI on simulated Windows."""

import json
import sys

import pytest

from support.inert_gpus import touched_by, uuid_of
from support.matrix import exhaustive
from support.processes import is_alive, python
from testbed.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulates Windows on Linux")

COMFYUI = """
import json, os, sys, types
flags = json.loads(sys.argv[1])
os.environ.setdefault("CUDA_VISIBLE_DEVICES", sys.argv[2])  # As ComfyUI does, before it imports torch.
sys.modules["comfy.cli_args"] = types.SimpleNamespace(args=types.SimpleNamespace(**flags))
import torch
from wan_sp.nodes.host import gpus, settings
from wan_sp.sp_backend import gpu_visibility, hidden_gpus
if sys.argv[3:] == ["restart"]:  # As the Manager does.
    os.execv(sys.executable, sys.orig_argv[:-1])
if os.environ.get("SIMULATED_DRIVER") == "hung":
    hidden_gpus.LISTING_SECONDS = 3
pool = settings.Settings().pool_devices(torch.device("cuda:0"))
cards = [gpu_visibility.confining_variables(x)["CUDA_VISIBLE_DEVICES"] for x in pool]
print(json.dumps([os.getpid(), cards, gpus.summary_of(pool), gpus.why_alone(pool[-1])]))
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return the workers' cards, their summary and `why_alone`. `visible` is what ComfyUI sets."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("NCCL_RULES_TRACES")  # No rank starts, and the checker is slow to import.

    def start(*words, flags=None, visible="0", **env):
        env |= {"SIMULATE": "windows gpus", "SIMULATED_GPU_LOG": str(tmp_path)}
        done = python("-c", COMFYUI, json.dumps(flags or {}), visible, *words, cwd=tmp_path, env=env)
        pid, cards, summary, why = json.loads(done.stdout)
        assert touched_by(pid, tmp_path) == set(map(int, visible.split(",")))
        assert "--cuda-device all" not in why
        return [[f"GPU-{uuid_of(x)}" for x in range(3)].index(card) for card in cards], summary, why

    return start


@pytest.mark.parametrize("words", [exhaustive([]), ["restart"]], ids=["first start", "restart"])
def test_the_workers_get_the_gpus_that_comfyui_hides_in_cudas_order(start, words):
    assert start(*words) == (
        [0, 1, 2],
        "1 x RTX 5090 + 1 x RTX 4090 + 1 x RTX 3060",
        "Only one GPU (RTX 3060) is in use, of 3, as Wan SP Settings asks.",
    )


@pytest.mark.parametrize(
    ("choice", "cards", "said"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, [0], "of this machine's 3, as CUDA_VISIBLE_DEVICES=0 asks"),
        ({"flags": {"cuda_device": "0"}}, [0], "of this machine's 3, as --cuda-device asks"),
        exhaustive({"flags": {"cuda_device": "2,1"}, "visible": "2,1"}, [2, 1], "of 2"),
        exhaustive({"flags": {"default_device": 1}, "visible": "1,0,2"}, [1, 0, 2], "of 3"),
        exhaustive({"visible": "1"}, [1], "as CUDA_VISIBLE_DEVICES=1 asks"),  # By a plugin.
    ],
)
def test_a_users_choice_holds(start, choice, cards, said):
    chosen, _, why = start(**choice)
    assert chosen == cards
    assert said in why


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("hung", "the driver did not answer in 3 s"),
        exhaustive("absent", "Could not find module 'nvcuda.dll'"),
        exhaustive("failing", "cuInit failed with CUDA error 999"),
        exhaustive("crashing", "ended with status 5"),
        exhaustive("other cards", "lacks the GPU in use"),
    ],
)
def test_a_search_that_fails_leaves_one_gpu_and_says_why(start, tmp_path, fault, said):
    cards, _, why = start(SIMULATED_DRIVER=fault)
    assert cards == [0]
    assert said in why
    processes = [int(log.name) for log in tmp_path.iterdir()]
    assert len(processes) <= 2, "It is not tried again."
    assert eventually(lambda: not any(map(is_alive, processes)), 10)
