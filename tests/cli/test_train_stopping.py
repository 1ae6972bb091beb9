"""Signals, a full disk and a deleted cache cost a run none of its steps."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from diffusers import UniPCMultistepScheduler

from support.matrix import exhaustive
from support.processes import PROGRAMS, is_alive
from support.training import assert_same_run, curve, on_ranks, train, write_clips, write_config
from testbed.waiting import eventually
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.training import event_log, export, latent_cache, loop, validation
from wan_sp.training.failures import RunStopped

SETTINGS = {"steps": 4, "text_tokens": 32, "sample_prompts": ["a heron", "two"], "sample_steps": 2}


@pytest.fixture(scope="module")
def straight(folder, tmp_path_factory):
    here = tmp_path_factory.mktemp("straight")
    write_clips(here / "clips")
    assert train(write_config(here, folder(), sample_every=2, **SETTINGS)) == 0
    return here / "run"


@pytest.fixture
def config(folder, tmp_path):
    write_clips(tmp_path / "clips")
    return lambda **more: write_config(tmp_path, folder(), **SETTINGS | more)


@contextmanager
def before_call(owner, name, number, act):
    """Call `act` before the call of that number, counted from 1. Yields the list of all calls."""
    real, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(args)
        if len(calls) == number:
            act()
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield calls


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def names(folder):
    return sorted(x.name for x in folder.glob("*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda x: x.name)
def test_a_signal_gives_a_checkpoint_of_the_last_step(config, straight, tmp_path, capsys, number):
    handler = signal.getsignal(number)
    with before_call(loop, "learning_rate", 3, lambda: signal.raise_signal(number)):
        status = train(config())
    assert "Training was interrupted, and step" in capsys.readouterr().err
    assert (status, signal.getsignal(number)) == (128 + number, handler)
    assert names(tmp_path / "run/checkpoints") == [f"step-{curve(tmp_path / 'run')[-1][0]:06d}"]
    assert train(config()) == 0
    assert_same_run(tmp_path / "run", straight)


def test_a_sample_is_broken_off_and_made_on_resuming(config, straight, tmp_path):
    samples = tmp_path / "run/samples"
    with before_call(UniPCMultistepScheduler, "step", 3, lambda: signal.raise_signal(signal.SIGINT)) as calls:
        assert train(config(sample_every=2)) == 130
    assert (len(calls), names(samples)) == (3, ["step-000002-0.mp4"])
    first = (samples / "step-000002-0.mp4").stat().st_mtime_ns
    assert train(config(sample_every=2)) == 0
    assert (samples / "step-000002-0.mp4").stat().st_mtime_ns == first
    assert names(samples) == names(straight / "samples")
    assert all(x.read_bytes() == (straight / "samples" / x.name).read_bytes() for x in samples.iterdir())


def test_training_goes_on_without_its_log_and_its_samples(config, tmp_path, capsys):
    with (
        before_call(event_log.RecordWriter, "write", 4, full_disk),
        before_call(validation, "write_video", 1, full_disk),
    ):
        assert train(config()) == 0
    said = capsys.readouterr().err
    assert said.count("(No space left on device), so training goes on without it") == 2
    assert names(tmp_path / "run/samples") == ["step-000004-1.mp4"]
    assert (tmp_path / "run/lora.safetensors").exists()


def test_the_cache_may_go_while_an_entry_is_read(config, straight, tmp_path, monkeypatch):
    """safetensors has torch open a file again to map it, which raises no OSError if it has gone by then."""
    cache, map_file = tmp_path / "run/cache", torch.UntypedStorage.from_file

    def delete_first(file, **options):
        if cache in Path(file).parents:
            shutil.rmtree(cache)
        return map_file(file, **options)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", delete_first)
    assert train(config()) == 0
    assert_same_run(tmp_path / "run", straight)


def with_a_fault_on_one_rank(mesh, config, fault):
    run = config.with_suffix("")
    rank, *patch = {
        "signal": (1, loop, "learning_rate", 3, lambda: signal.raise_signal(signal.SIGTERM)),
        "cache": (0, loop, "learning_rate", 3, lambda: shutil.rmtree(run / "cache")),
        "caption": (0, latent_cache, "save_file", 1, full_disk),
        "clip": (0, latent_cache, "save_file", 7, full_disk),
        "checkpoint": (0, export, "save_file", 2, full_disk),
        "export": (0, export, "save_file", 3, full_disk),
    }[fault]
    if rank != mesh.sp.rank:
        patch[-1] = lambda: None
    with before_call(*patch), pytest.raises(WanSPError) as caught:
        on_ranks(mesh, config)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize(
    ("fault", "words", "saved"),
    [
        exhaustive("signal", "interrupted, and step 2 is saved", [2]),
        ("cache", "deleted or damaged during training, and step 2 is saved", [2]),
        exhaustive("caption", "No space left", []),
        exhaustive("clip", "No space left", []),
        ("checkpoint", "No space left", [3]),
        exhaustive("export", "No space left", [3, 4]),
    ],
)
def test_a_fault_on_one_rank_ends_all_with_one_sentence(
    ranks, config, straight, tmp_path, fault, words, saved
):
    first, second = ranks(2).run(with_a_fault_on_one_rank, config(checkpoint_every=3), fault)
    assert first == second
    assert first[0] is RunStopped
    assert words in first[1]
    assert names(tmp_path / "run/checkpoints") == [f"step-{step:06d}" for step in saved]
    assert train(config()) == 0
    assert_same_run(tmp_path / "run", straight)


@contextmanager
def started(*words, cwd, **variables):
    """Run Python as a terminal would, and yield it with the file that has its standard error."""
    log = cwd / "stderr"
    command, env = [sys.executable, *map(str, words)], os.environ | variables
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, cwd=cwd, env=env, stderr=stderr, start_new_session=True) as process,
    ):
        try:
            yield process, log
        finally:
            process.kill()


@pytest.mark.exhaustive
@pytest.mark.parametrize("system", ["linux", "windows"])
def test_a_signal_to_the_launcher_and_all_its_ranks_counts_once(config, tmp_path, system):
    words = "-m", "wan_sp", "train", config(steps=10**6, checkpoint_every=10**6, sharding="none")
    variables = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0", "SIMULATE": system, "SIMULATED_DISK": str(tmp_path)}
    with started(*words, "--sp-degree", 2, "--devices", "cpu", cwd=tmp_path, **variables) as (launcher, log):
        assert eventually(lambda: launcher.poll() is not None or "loss=" in log.read_text(), 240)
        number = signal.SIGINT if system == "windows" else signal.SIGTERM  # A console; a job scheduler.
        for process in [*psutil.Process(launcher.pid).children(), launcher]:
            process.send_signal(number)
        assert launcher.wait(120) == 128 + number
    assert names(tmp_path / "run/checkpoints") == [f"step-{curve(tmp_path / 'run')[-1][0]:06d}"]
    assert log.read_text().count("is saved; run the same command") == 1
    assert "Traceback" not in log.read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("launch", [(), ("-m", "wan_sp", "run", "--devices", "cpu")], ids=["alone", "run"])
def test_a_second_signal_ends_a_step_that_never_returns(config, tmp_path, launch):
    words = *launch, PROGRAMS / "stuck_in_a_step.py", config(checkpoint_every=2)
    with started(*words, cwd=tmp_path) as (process, log):
        assert eventually(lambda: process.poll() is not None or Path(tmp_path, "stuck").exists(), 240)
        ranks = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert eventually(lambda: "a second Ctrl-C ends it at once" in log.read_text())
        time.sleep(0.5)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    assert not any(is_alive(rank.pid) for rank in ranks)
    assert names(tmp_path / "run/checkpoints") == ["step-000002"]


@pytest.mark.exhaustive
def test_a_rank_whose_peer_has_died_does_not_wait_to_save(config, tmp_path):
    words = "-m", "wan_sp", "run", "--sp-degree", 2, "--devices", "cpu", PROGRAMS / "stuck_in_a_step.py"
    with started(*words, config(), cwd=tmp_path, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1000") as (launcher, log):
        assert eventually(lambda: launcher.poll() is not None or Path(tmp_path, "stuck").exists(), 240)
        next(x for x in psutil.Process(launcher.pid).children() if x.environ()["RANK"] == "1").kill()
        assert launcher.wait(120) == 1
    assert "rank 1 was killed" in log.read_text().splitlines()[-1]
