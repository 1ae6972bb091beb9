import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import av
import filelock
import psutil
import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file

from support import models
from support.matrix import exhaustive
from support.permissions import mode, umask
from support.processes import PROGRAMS, python
from support.training import (
    assert_same_run,
    curve,
    on_ranks,
    opened,
    reference_loss,
    train,
    write_clips,
    write_config,
    write_mixed_clips,
)
from testbed import files
from testbed.waiting import eventually
from wan_sp import __file__ as package
from wan_sp.cli.main import main
from wan_sp.pipelines.causal.recipes import Recipe, recipe_of
from wan_sp.training import checkpoint, loop


@pytest.fixture(autouse=True)
def clips(tmp_path):
    return write_clips(tmp_path / "clips")


def next_loss(config, model):
    """Of stock diffusers, on the example of the run's last step."""
    plan, _, dataset = opened(config)
    x, objective = dataset.example_at(plan.spec.config.steps - 1), plan.spec.objective
    return reference_loss(model, [x], objective.gives_first, objective.block_frames).item()


@pytest.mark.exhaustive
def test_it_starts_its_ranks_and_its_lora_loads_in_stock_diffusers(folder, stock, tmp_path):
    settings = {"steps": 4, "checkpoint_every": 1, "keep_checkpoints": 2, "lora_rank": 4, "lora_alpha": 12}
    settings |= {"sample_prompts": ["a heron"], "sample_every": 3, "sample_steps": 1}
    config = write_config(tmp_path, folder(), "-é $$ ${local_rank}", **settings)
    done = python("-m", "wan_sp", "train", config, "--sp-degree", 2, "--devices", "cpu", cwd=tmp_path)
    output = config.with_suffix("")
    assert "3 clips at 80x48, up to 9 frames at 16 a second, on 1 x 2 ranks" in done.stdout
    assert "4/4" in done.stderr
    assert "warning" not in done.stderr.lower()
    assert sorted(x.name for x in (output / "checkpoints").iterdir()) == ["step-000003", "step-000004"]
    assert sorted(x.name for x in (output / "samples").iterdir()) == [
        "step-000003-0.mp4",
        "step-000004-0.mp4",
    ]

    pipe, last = stock(), curve(output)[-1][1]
    assert next_loss(config, pipe.transformer) != pytest.approx(last, rel=1e-2)
    pipe.load_lora_weights(output / "checkpoints/step-000003/lora.safetensors")
    assert next_loss(config, pipe.transformer) == pytest.approx(last, rel=1e-4)
    torch.testing.assert_close(
        *(load_file(output / x / "lora.safetensors") for x in (".", "checkpoints/step-000004"))
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        exhaustive("i2v", {}),
        ("a14b-i2v", {"expert": "low", "method": "full"}),
        exhaustive("a14b", {"expert": "high"}),
        exhaustive("5b", {"task": "i2v", "method": "full", "height": 32, "width": 96}),
        exhaustive("t2v", {"task": "i2v", "causal": True, "block_frames": 2}),
        exhaustive("5b", {"causal": True, "block_frames": 1, "method": "full", "height": 32, "width": 96}),
    ],
    ids=str,
)
def test_every_kind_of_model_learns_and_exports_what_it_learnt(
    ranks, folder, stock, tmp_path, kind, settings
):
    samples = {"sample_prompts": "a heron", "sample_steps": 2}
    ranks(2).run(on_ranks, write_config(tmp_path, folder(kind), steps=1, **settings, **samples))
    with av.open(tmp_path / "run/samples/step-000001-0.mp4") as container:
        assert container.streams.video[0].frames == 9

    name, pipe = "transformer_2" if settings.get("expert") == "low" else "transformer", stock(kind)
    exported = tmp_path / "run" / (name if "method" in settings else "lora.safetensors")
    if "method" in settings:
        model = WanTransformer3DModel.from_pretrained(shutil.copytree(exported, tmp_path / "copy"))
    else:
        pipe.load_lora_weights(load_file(exported))
        model = pipe.transformer
    recipes = {None: None, 2: Recipe(2, 4, 0), 1: Recipe(1, 2, 1)}
    assert recipe_of(exported, model.config) == recipes[settings.get("block_frames")]
    assert train(config := write_config(tmp_path, folder(kind), steps=2, **settings)) == 0
    assert next_loss(config, model) == pytest.approx(curve(tmp_path / "run")[-1][1], rel=1e-4)


@pytest.mark.exhaustive
def test_it_resumes_at_any_degree_on_the_same_curve(ranks, folder, tmp_path):
    def config(name, steps, accumulation=2, **more):
        settings = {
            "method": "full",
            "learning_rate": 1e-3,
            "warmup_steps": 3,
            "batch_size": 2,
            "cache": "cache",
        }
        return write_config(
            tmp_path, folder(), name, steps=steps, accumulation=accumulation, **settings, **more
        )

    ranks(4).run(on_ranks, config("run", 2, accumulation=1), 2)
    ranks(3).run(on_ranks, config("run", 3, sharding="none"))
    assert train(config("run", 5)) == 0
    ranks(2).run(on_ranks, config("run", 7))
    assert train(config("straight", 7)) == 0
    assert_same_run(tmp_path / "run", tmp_path / "straight")


@pytest.mark.parametrize("moment", [exhaustive("save_tensors"), "_sync", exhaustive("shutil.rmtree")])
def test_a_save_that_fails_at_any_point_leaves_a_run_that_resumes(folder, tmp_path, capsys, moment):
    configs = [
        write_config(tmp_path, folder(), x, steps=4, checkpoint_every=1, keep_checkpoints=1) for x in "ab"
    ]
    *_, name = moment.split(".")
    owner = getattr(checkpoint, moment.split(".")[0]) if "." in moment else checkpoint
    real = getattr(owner, name)

    def full_disk(*args, **kwargs):
        if (tmp_path / "a/checkpoints/step-000002").exists() and not kwargs.get("ignore_errors"):
            raise OSError("No space left on device")
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, full_disk)
        assert train(configs[0]) == 1
    assert "earlier ones are whole" in capsys.readouterr().err
    assert [train(config) for config in configs] == [0, 0]
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.exhaustive
def test_killed_within_a_save_and_between_two_it_goes_on_along_the_same_curve(folder, tmp_path, referee):
    settings = {
        "steps": 40,
        "checkpoint_every": 5,
        "method": "full",
        "learning_rate": 1e-3,
        "schedule": "cosine",
    }
    config, saved = write_config(tmp_path, folder(), **settings), tmp_path / "run/checkpoints"
    ranks = ["-m", "wan_sp", "run", "--sp-degree", 2, "--devices", "cpu"]
    assert python(*ranks, PROGRAMS / "killed_while_saving.py", config, cwd=tmp_path, check=False).returncode
    assert sorted(x.name for x in saved.iterdir()) == [".unfinished", "step-000005"]

    command = [sys.executable, "-m", "wan_sp", "train", config, "--sp-degree", "3", "--devices", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        has_saved = eventually((saved / "step-000015").exists, 240)
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    referee.forgive()
    assert has_saved
    assert not (saved / "step-000040").exists()
    assert [train(config), train(write_config(tmp_path, folder(), "straight", **settings))] == [0, 0]
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_the_docs_run_on_mixed_clips_is_interrupted_and_resumes_at_another_degree(tmp_path, clips, capsys):
    page = (Path(package).parent / "docs/training.md").read_text("utf-8").partition("## Try it")[2]
    text, shell = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("toml", "sh"))
    copy_toy, first, second = (shlex.split(x, comments=True)[1:] for x in shell.splitlines())
    assert first[:2] == second[:2] == ["train", "toy.toml"]
    assert first != second
    write_mixed_clips(clips)
    python(*copy_toy, cwd=tmp_path)
    (tmp_path / "toy.toml").write_text(text)
    (tmp_path / "straight.toml").write_text(text.replace('"run"', '"straight"'))

    saved, command = tmp_path / "run/checkpoints", [sys.executable, "-m", "wan_sp", *first]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as launcher:
        assert eventually(lambda: launcher.poll() is not None or any(saved.glob("step-*")), 240)
        launcher.send_signal(signal.SIGINT)
        printed, said = launcher.communicate()
    assert "48x80: 2 clips" in printed
    assert launcher.returncode == 130
    last = curve(tmp_path / "run")[-1][0]
    assert said.count(f"Training was interrupted, and step {last} is saved") == 1
    assert "Traceback" not in said
    assert (saved / f"step-{last:06d}/state.json").exists()
    assert not (tmp_path / "run/lora.safetensors").exists()

    assert [main(["train", str(tmp_path / x), *second[2:]]) for x in ("toy.toml", "straight.toml")] == [0, 0]
    assert "warning" not in capsys.readouterr().err
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_with_buckets_epochs_end_on_the_same_curve_however_a_step_is_split(ranks, folder, tmp_path, clips):
    def config(name, epochs, **split):
        return write_config(
            tmp_path, folder(), name, buckets=True, steps=None, epochs=epochs, cache="cache", **split
        )

    write_mixed_clips(clips)
    ranks(2).run(on_ranks, config("run", 2, batch_size=2), 2)
    ranks(2).run(on_ranks, config("run", 3, accumulation=4))
    assert [train(config(name, 5, batch_size=4)) for name in ("run", "straight")] == [0, 0]
    assert len(curve(tmp_path / "run")) == 8  # 5 x 6 clips, 4 at a time.
    assert_same_run(tmp_path / "run", tmp_path / "straight")
    assert train(config("run", 4, batch_size=4)) == 2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("i2v", {}),
        exhaustive("a14b-i2v", {"expert": "low"}),
        exhaustive("5b", {"task": "i2v", "height": 64, "width": 96}),
        exhaustive("t2v", {"task": "i2v", "causal": True, "block_frames": 2}),
    ],
    ids=str,
)
def test_every_kind_of_model_takes_buckets_and_an_fp8_base(
    ranks, folder, stock, tmp_path, clips, kind, settings
):
    write_mixed_clips(clips)
    model = getattr(stock(kind), "transformer_2" if "expert" in settings else "transformer")
    files.write_transformer(tmp_path / "fp8.safetensors", model, "scaled fp8")
    settings = {"buckets": True, "transformer": "fp8.safetensors", "learning_rate": 1e-12, **settings}
    samples = {"sample_prompts": "a heron", "sample_steps": 1, "sample_image": "clips/d.mov"}
    config = write_config(tmp_path, folder(kind), steps=6, **settings, **samples)
    ranks(2).run(on_ranks, config)
    plan, _, dataset = opened(config)
    for step, loss in curve(tmp_path / "run"):
        objective, x = plan.spec.objective, dataset.example_at(step - 1)
        expected = reference_loss(model, [x], objective.gives_first, objective.block_frames)
        assert loss == pytest.approx(expected.item(), rel=1e-4)
    with av.open(tmp_path / "run/samples/step-000006-0.mp4") as container:
        assert container.streams.video[0].height > container.streams.video[0].width


def kohya_lora(model):
    """Of ranks 4 and 2, with an alpha, and none on the feed-forward layers. Also what it adds."""
    tensors, added = {}, {}
    for index, (name, x) in enumerate(model.blocks.named_parameters("blocks")):
        if x.ndim == 2 and ".attn" in name:
            rank, key = 4 if "attn1" in name else 2, files.original(name)[:-7].replace(".", "_")
            down, up = (
                models.randn(rank, x.shape[1], seed=index),
                models.randn(len(x), rank, seed=-index),
            )
            tensors |= {f"lora_unet_{key}.lora_down.weight": down, f"lora_unet_{key}.lora_up.weight": up}
            tensors[f"lora_unet_{key}.alpha"], added[name] = torch.tensor(3.0), up @ down * 3 / rank
    return tensors, added


def test_a_run_starts_from_init_lora_and_trains_the_layers_that_it_lacks_too(
    ranks, folder, stock, tmp_path, capsys
):
    model = stock().transformer
    tensors, added = kohya_lora(model)
    save_file(tensors, tmp_path / "start.safetensors")
    settings = {"init_lora": "start.safetensors", "lora_alpha": 12}
    ranks(2).run(on_ranks, config := write_config(tmp_path, folder(), steps=1, **settings))
    (_, loss), *_ = curve(tmp_path / "run")
    assert loss == pytest.approx(next_loss(config, files.changed(model, (1, added))), rel=1e-4)
    assert loss != pytest.approx(next_loss(config, model), rel=1e-2)
    exported = load_file(tmp_path / "run/lora.safetensors")
    assert all(x.shape[1] == 4 and x.any(0).all() for key, x in exported.items() if "lora_B" in key)

    pipe = stock()
    pipe.load_lora_weights(exported)
    again = write_config(tmp_path, folder(), "again", steps=1, init_lora="run")
    for each in (again, write_config(tmp_path, folder(), steps=2, **settings)):
        assert train(each) == 0
        last = curve(each.with_suffix(""))[-1][1]
        assert last == pytest.approx(next_loss(each, pipe.transformer), rel=1e-4)
    assert train(write_config(tmp_path, folder(), steps=3, init_lora="again", lora_alpha=12)) == 2
    assert "did not start from this init_lora" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda x: x, {"lora_rank": 32}, "has rank 4, so lora_rank cannot be 32"),
        (lambda _: files.distillation_lora(models.transformer())[0], {}, "cannot be continued"),
        (lambda x: {key: each * torch.nan for key, each in x.items()}, {}, "NaN or infinite"),
        (lambda x: {f"transformer_2.{key}": each for key, each in x.items()}, {}, "for a low-noise expert"),
        (lambda x: x | {"lora_unet_blocks_0_self_attn_q.dora_scale": torch.ones(1)}, {}, "DoRA"),
    ],
    ids=["rank", "differences", "nan", "expert", "dora"],
)
def test_a_lora_that_cannot_be_continued_is_refused(folder, tmp_path, capsys, change, settings, words):
    save_file(change(kohya_lora(models.transformer())[0]), tmp_path / "start.safetensors")
    assert train(write_config(tmp_path, folder(), init_lora="start.safetensors", **settings))
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_expert_with_no_noise_levels_and_a_data_set_of_given_frames_are_refused(folder, tmp_path, capsys):
    index = shutil.copytree(folder("a14b"), tmp_path / "model") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"boundary_ratio": 1.0}))
    assert train(write_config(tmp_path, "model", expert="high")) == 2
    assert "can learn nothing: the model's boundary_ratio" in capsys.readouterr().err
    write_mixed_clips(tmp_path / "clips")
    (tmp_path / "a.csv").write_text("image,caption\nclips/f.png,a heron\n")
    assert train(write_config(tmp_path, folder("5b"), data="a.csv", task="i2v", height=32, width=96)) == 2
    assert "can learn nothing: with task = 'i2v'" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_all_faults_of_the_data_are_named_before_anything_starts(folder, tmp_path, clips, capsys):
    (clips / "a.txt").unlink()
    os.truncate(clips / "b.mov", 5000)
    (clips / "c.txt").write_text(" \n")
    assert train(write_config(tmp_path, folder()), "--sp-degree", 2) == 2
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "wan-sp: The data set has 3 faults:"
    for line, words in zip(
        lines[1:], ["a.mov' has no caption", "c.mov' has no caption", "b.mov' is damaged"], strict=True
    ):
        assert words in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("t2v", {"num_epochs": 3}, "did you mean 'epochs'"),
        ("t2v", {"network_dim": 8}, "did you mean 'lora_rank'"),
        ("t2v", {"lr": 0.1}, "did you mean 'learning_rate'"),
        ("t2v", {"max_train_epochs": 3}, "did you mean 'epochs'"),
        ("t2v", {"resolution": [480, 832]}, "set 'height' and 'width'"),
        ("t2v", {"learning_rate": 0}, "can learn nothing: learning_rate is 0"),
        ("5b", {"task": "i2v", "frames": 1, "height": 32, "width": 96}, "can learn nothing: with task"),
        ("t2v", {"task": "i2v", "causal": True, "fps": 4}, "clips of under 5 frames at 4 a second"),
        ("t2v", {"init_lora": "run/lora.safetensors"}, "files that this run replaces"),
        ("t2v", {"init_lora": "nowhere"}, "does not exist"),
        ("t2v", {"data": None}, "lacks data"),
        ("t2v", {"frames": 10}, "try 9"),
        ("t2v", {"height": 50}, "multiple of 16"),
        ("t2v", {"task": "i2v"}, "not made for task"),
        ("t2v", {"expert": "low"}, "only one transformer"),
        ("t2v", {"block_frames": 2}, "without causal = true"),
        ("t2v", {"output": "clips/a.txt/x"}, "cannot be written"),
        ("a14b", {}, "set expert"),
        ("i2v", {"causal": True}, "whole clip at once"),
        ("vace", {}, "VACE cannot be trained"),
    ],
    ids=str,
)
def test_a_config_that_does_not_suit_its_model_is_refused(folder, tmp_path, capsys, kind, settings, words):
    assert train(write_config(tmp_path, folder(kind), **settings))
    assert words in capsys.readouterr().err


def test_another_trainers_file_has_all_its_keys_pointed_to_ours_at_once(tmp_path, capsys):
    text = "output_dir = 'a'\n[model]\nckpt_path = 'b'\n[[datasets]]\nnum_repeats = 2\nbatch_size = 1\n"
    (tmp_path / "a.toml").write_text(text)
    assert train(tmp_path / "a.toml") == 2
    expected = ["mean 'output'", "table 'model'", "mean 'model'", "table 'datasets'", "raise 'epochs'"]
    for line, words in zip(capsys.readouterr().err.splitlines()[1:], expected, strict=True):
        assert words in line


def test_text_beyond_the_text_length_is_said_even_if_it_is_cached(folder, stock, tmp_path, clips, capsys):
    long = "a heron " * 20
    (clips / "b.txt").write_text(long)
    tokens = len(stock().tokenizer(long.strip()).input_ids)
    assert train(write_config(tmp_path, folder(), "fits", steps=1, text_tokens=tokens)) == 0
    assert "cut off" not in capsys.readouterr().err
    for steps in (1, 2):
        assert train(write_config(tmp_path, folder(), steps=steps, text_tokens=tokens - 1)) == 0
        assert re.search(
            rf"end of 1 caption is cut off .*b\.mov', has {tokens} tokens", capsys.readouterr().err
        )


def test_a_checkpoint_that_cannot_be_used_is_named_and_kept(folder, tmp_path, capsys, monkeypatch):
    def refused(words, **settings):
        assert train(write_config(tmp_path, folder(), **{"steps": 3, **settings}))
        assert words in capsys.readouterr().err

    assert train(write_config(tmp_path, folder())) == 0
    saved = tmp_path / "run/checkpoints/step-000002"
    state = json.loads((saved / "state.json").read_text())
    assert (state["format"], state["step"], state["position"]) == (1, 2, 2)
    refused("trained with lora_rank = 32, not 8", lora_rank=8)
    refused("already at step 2", steps=1)
    refused("folder of the model that is trained", output=str(folder()))
    monkeypatch.setattr(loop, "_LOCK_SECONDS", 0)
    with filelock.FileLock(tmp_path / "run/.lock"):
        refused("Another run is writing")
    os.truncate(next(saved.glob("tensors/*.distcp")), 1000)
    refused("step-000002' is damaged")
    (saved / "state.json").write_text(json.dumps(state | {"format": 2}))
    refused("upgrade wan-sp")
    assert list(saved.parent.iterdir()) == [saved]


def test_a_change_of_settings_on_resuming_is_pointed_out(folder, tmp_path, capsys):
    assert train(write_config(tmp_path, folder(), steps=1)) == 0
    assert train(write_config(tmp_path, folder(), seed=1)) == 0
    assert "goes on from step 1 with another seed than before" in capsys.readouterr().err


def test_gradients_that_are_not_finite_stop_the_run(folder, tmp_path, capsys):
    model = models.transformer()
    model.proj_out.bias.data[0] = torch.inf
    files.write_transformer(tmp_path / "broken.safetensors", model, "fp32")
    assert train(write_config(tmp_path, folder(), transformer="broken.safetensors")) == 1
    assert "NaN or infinite" in capsys.readouterr().err
    assert not (tmp_path / "run/lora.safetensors").exists()


def test_all_that_a_run_writes_follows_the_umask_and_a_linked_checkpoint_is_kept(folder, tmp_path):
    settings = {"sample_prompts": "a heron", "sample_steps": 1, "keep_checkpoints": 1}
    with umask(0o027):
        assert train(write_config(tmp_path, folder(), steps=1, **settings)) == 0
    written = [x for x in (tmp_path / "run").rglob("*") if x.is_file() and x.name != ".lock"]
    assert {x.suffix for x in written} >= {".safetensors", ".distcp", ".json", ".mp4"}
    assert {mode(x) for x in written} == {0o640}

    (tmp_path / "run/lora.safetensors").chmod(0o664)
    first = tmp_path / "run/checkpoints/step-000001"
    first.symlink_to(first.rename(tmp_path / "elsewhere"))
    assert train(write_config(tmp_path, folder(), steps=2)) == 0
    assert train(write_config(tmp_path, folder(), steps=3, keep_checkpoints=1)) == 0
    assert mode(tmp_path / "run/lora.safetensors") == 0o664
    assert [x.name for x in first.parent.iterdir()] == ["step-000003"]
    assert (tmp_path / "elsewhere/state.json").exists()
