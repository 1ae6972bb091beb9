"""Real processes, with Windows' differences simulated by `support/windows.py`. None of this is Windows."""

import errno
import io
import os
import shutil
import signal
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

from support import pythons
from support.matrix import exhaustive
from support.models import assert_same, request
from support.processes import PROGRAMS, is_alive, python
from support.training import curve, write_clips, write_config
from testbed.waiting import eventually
from wan_sp.cli.main import main
from wan_sp.remote import model_runner
from wan_sp.sp_backend import gpu_visibility, torch_build
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.pool import channel

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info < (3, 11), reason="needs /proc, and a Python that reads ._pth"
)

RUN = ("-m", "wan_sp", "run", "--sp-degree", 2)


@pytest.fixture(autouse=True)
def _windows(tmp_path, monkeypatch):
    (tmp_path / "José").mkdir()
    monkeypatch.setenv("SIMULATE", "windows")
    monkeypatch.setenv("SIMULATED_DISK", str(tmp_path))
    monkeypatch.setenv("WAN_SP_TIMEOUT", "120")  # So that a hang is reported with its stacks.
    monkeypatch.setenv("TMPDIR", str(tmp_path / "José"))


def left_over(tmp_path):
    return list((tmp_path / "José").glob("wan-sp-*"))


@pytest.mark.parametrize("installation", [pythons.redirecting, exhaustive(pythons.embedded)])
def test_a_pool_makes_the_stock_video_whatever_a_plugin_puts_on_the_path(
    folder, video, tmp_path, installation
):
    (plugin := tmp_path / "plugin").mkdir()
    for name in ("random", "json", "queue", "psutil", "torch", "numpy", "diffusers", "support"):
        (plugin / f"{name}.py").write_text(f"raise SystemExit('the plugin has a {name} of its own')")
    model = shutil.copytree(folder(), tmp_path / "model")
    program = installation(tmp_path / "python")
    python(PROGRAMS / "pool_on_windows.py", model, plugin, cwd=tmp_path, program=program)

    results = torch.load(tmp_path / "results.pt")
    assert_same(results["frames"], video())
    assert results["pids"] == results["own pids"] == results["shared pids"]
    assert "Windows cannot replace a file that is open" in results["saving"]
    assert "rank 1 was ended by an access violation (0xC0000005)" in results["crash"]
    assert not left_over(tmp_path)


def test_run_makes_the_stock_video_with_an_embedded_python(folder, stock, tmp_path):
    script = PROGRAMS / "on_every_rank.py", folder(), tmp_path
    program = pythons.embedded(tmp_path / "python")
    done = python(*RUN, "--devices", "cpu", *script, cwd=tmp_path, program=program)
    assert "Traceback" not in done.stderr
    assert "libuv" not in done.stderr

    saved, pipe = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)], stock()
    torch.set_rng_state(saved[0]["state"])
    expected = pipe(**request(generator=None)).frames
    for result in saved:
        assert_same(result["frames"], expected)
    assert not left_over(tmp_path)


@pytest.mark.exhaustive
def test_train_follows_the_curve_of_one_process(folder, tmp_path):
    write_clips(tmp_path / "clips")
    settings = {"steps": 3, "checkpoint_every": 1, "keep_checkpoints": 1, "sharding": "none"}
    ours, alone = (write_config(tmp_path, folder(), name, **settings) for name in ("ours", "alone"))
    python("-m", "wan_sp", "train", ours, "--sp-degree", 2, "--devices", "cpu", cwd=tmp_path)
    assert main(["train", str(alone), "--devices", "cpu"]) == 0
    assert dict(curve(tmp_path / "ours")) == pytest.approx(dict(curve(tmp_path / "alone")), rel=1e-4)
    assert [x.name for x in (tmp_path / "ours/checkpoints").iterdir()] == ["step-000003"]


def test_run_names_the_rank_that_failed_and_ends_the_other_with_its_child(tmp_path):
    script = """
import os, subprocess, time, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    print(subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid)
dist.barrier()
if dist.get_rank() == 0:
    time.sleep(600)
raise ValueError("the first cause")
"""
    (tmp_path / "script.py").write_text(script)
    program = pythons.redirecting(tmp_path / "python")
    done = python(*RUN, "--devices", "cpu", "script.py", cwd=tmp_path, program=program, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "wan-sp: rank 1 raised ValueError: the first cause"
    assert eventually(lambda: not is_alive(int(done.stdout.split()[-1])))


@pytest.mark.exhaustive
def test_ctrl_c_lets_the_ranks_of_run_clean_up(tmp_path):
    script = """
import pathlib, time
try:
    print("ready", flush=True)
    time.sleep(600)
finally:
    time.sleep(1)
    pathlib.Path("cleaned").touch()
"""
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, "-m", "wan_sp", "run", "--devices", "cpu", "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as run:
        assert run.stdout.readline() == b"ready\n"
        os.killpg(run.pid, signal.SIGINT)  # As a console does.
    assert run.returncode == 130
    assert (tmp_path / "cleaned").exists()


def test_each_rank_of_run_sees_only_its_gpu(tmp_path):
    script = """
import os, pathlib, torch, wan_sp
from wan_sp.sp_backend.mesh import own_device
try:
    own_device("cuda")
except wan_sp.WanSPError as error:
    seen = torch.cuda.card, torch.cuda.device_count(), own_device(), own_device("2,0"), error
    pathlib.Path(os.environ["RANK"]).write_text(" ".join(map(str, seen)))
"""
    (tmp_path / "script.py").write_text(script)
    env = {"SIMULATE": "windows gpus", "CUDA_VISIBLE_DEVICES": "5,4,7"}
    python(*RUN, "--devices", "2,0", "script.py", cwd=tmp_path, env=env)
    for rank, card in enumerate(("card7", "card5")):
        seen = (tmp_path / str(rank)).read_text()
        assert seen.startswith(f"{card} 1 cuda:0 cuda:0 ")
        assert "name the devices with `wan-sp run --devices`" in seen


def test_a_worker_sees_only_its_gpu_and_the_caller_keeps_its_own_name_for_it(tmp_path):
    (tmp_path / "jobs.py").write_text("""
import torch
def look(worker, sent):
    return torch.cuda.card, torch.cuda.device_count(), str(sent), str(worker.mesh.device), worker.mesh.device
""")
    script = """
import os, torch, jobs
from wan_sp.sp_backend.pool.pool import Pool
os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # As a plugin may, when CUDA has already read it.
pool = Pool([torch.device("cuda:2")])
print(*pool.submit(jobs.look, pool.devices[0]).result()[0])
"""
    env = {"SIMULATE": "windows gpus", "CUDA_VISIBLE_DEVICES": "5,4,7"}
    assert python("-c", script, cwd=tmp_path, env=env).stdout == "card7 1 cuda:0 cuda:0 cuda:2\n"


@pytest.mark.parametrize(("callers", "evictions"), [("cuda:0", 0), ("cuda:1", 1)])
def test_only_the_worker_on_the_callers_gpu_makes_room_for_it(monkeypatch, callers, evictions):
    monkeypatch.setenv("WAN_SP_OWN_GPU", "1/2")
    worker = mock.Mock(**{"mesh.device": torch.device("cuda:0")})
    model_runner.free_memory(worker, callers, 1)
    assert worker.memory.evict_until.call_count == evictions


def test_rocm_is_confined_by_number_and_nccl_sees_every_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2, 3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    variables = gpu_visibility.confining_variables(torch.device("cuda:1"))
    assert variables["HIP_VISIBLE_DEVICES"] == variables["CUDA_VISIBLE_DEVICES"] == "3"
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert gpu_visibility.confining_variables(torch.device("cuda:1")) == {}


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"SIMULATE": "windows no-distributed"}, "needs torch.distributed"),
        exhaustive({"GLOO_DEVICE_TRANSPORT": "UV"}, "needs a gloo transport"),  # Linux's torch has no UV.
    ],
    ids=["no distributed", "no gloo transport"],
)
def test_a_torch_that_cannot_join_ranks_runs_one_and_says_so_for_more(folder, video, tmp_path, env, cause):
    write_clips(tmp_path / "clips")
    config = write_config(tmp_path, folder())
    script = """
import sys, torch, wan_sp
from support.models import request
from wan_sp.cli.main import main
model, config = sys.argv[1:]
for name in wan_sp.__all__:
    getattr(wan_sp, name)
pipe = wan_sp.WanSPPipeline.from_pretrained(model, sp_degree=1, devices="cpu")
torch.save(pipe(**request()).frames, "frames.pt")
try:
    wan_sp.WanSPPipeline.from_pretrained(model, sp_degree=2, devices="cpu")
except wan_sp.WanSPError as error:
    print("wan-sp:", error, file=sys.stderr)
for command in ("run", "train"):
    assert main([command, "--sp-degree", "2", "--devices", "cpu", config]) == 1
"""
    done = python("-c", script, folder(), config, cwd=tmp_path, env=env)
    assert_same(torch.load(tmp_path / "frames.pt"), video())
    said = [line for line in done.stderr.splitlines() if line.startswith("wan-sp:")]
    assert [cause in line for line in said] == [True] * 3
    assert "Traceback" not in done.stderr


def test_a_folder_whose_file_was_still_open_goes_with_the_next(tmp_path):
    script = """
from wan_sp.sp_backend.tempdir import ScratchDir
scratch = ScratchDir.temporary()
with open(scratch.path / "weights", "w"):
    scratch.close()
assert (scratch.path / "weights").exists()
ScratchDir.temporary().close()
"""
    python("-c", script, cwd=tmp_path)
    assert not left_over(tmp_path)


def test_a_pipe_without_a_reader_is_a_broken_pipe(monkeypatch):
    class Pipe(io.BytesIO):
        def write(self, data):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("wan_sp.sp_backend.safe_stdio.sys", types.SimpleNamespace(platform="win32"))
    with pytest.raises(BrokenPipeError):
        channel.send(Pipe(), [b"x"])


def test_a_temporary_folder_that_torch_cannot_name_is_refused(monkeypatch):
    monkeypatch.setattr(torch_build, "sys", types.SimpleNamespace(platform="win32"))

    class OutsideTheCodePage(str):
        def encode(self, encoding):
            return super().encode("cp1252")

    with pytest.raises(InputError, match="set TMPDIR"):
        torch_build.store_path(OutsideTheCodePage("C:/Users/鹭/Temp"))
