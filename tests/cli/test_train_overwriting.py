"""A run replaces only what it wrote itself, and passes no old result off as new."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import models
from support.films import write_film
from support.training import pixels, train, write_clips, write_config
from testbed import files
from wan_sp.training import loop

SETTINGS = {
    "transformer": "base.safetensors",
    "checkpoint_every": 1,
    "keep_checkpoints": 1,
    "text_tokens": 32,
}
SAMPLES = {"sample_prompts": "a heron", "sample_steps": 1}


@pytest.fixture(scope="module")
def finished(folder, tmp_path_factory):
    here = tmp_path_factory.mktemp("finished")
    write_clips(here / "clips")
    shutil.copytree(folder(), here / "model")
    files.write_transformer(here / "base.safetensors", models.transformer(), "fp32")
    assert train(write_config(here, "model", **SETTINGS, **SAMPLES)) == 0
    return here


@pytest.fixture
def project(finished, tmp_path):
    """A copy, with other paths and dates, of a project whose run has finished at step 2."""
    return shutil.copytree(finished, tmp_path / "copy", copy_function=shutil.copy)


def run(project, **settings):
    return train(write_config(project, "model", **SETTINGS | settings))


@pytest.fixture
def refused(project, capsys):
    def contents():
        found = (x for x in project.rglob("*") if x.is_file() and x.suffix != ".toml")
        return {x: x.read_bytes() for x in found if not x.match("cache/index.json")}

    def check(words, **settings):
        before = contents()
        assert run(project, **settings) == 2
        assert words in capsys.readouterr().err.splitlines()[-1]
        assert contents() == before

    return check


def other_transformer():
    model = models.transformer()
    model.blocks[-1].ffn.net[2].weight.data[3, 3] += 1
    return model


def test_base_weights_and_other_models_in_the_output_are_kept(project, refused):
    shutil.copytree(project / "model", project / "other")
    shutil.copytree(project / "model/transformer", project / "m/transformer")
    (weights,) = project.glob("m/transformer/*.safetensors")
    (project / "link.safetensors").symlink_to(weights)
    for base in (weights, weights.parent, "link.safetensors"):
        refused("The base weights", method="full", output="m", transformer=str(base))
    refused("move 'transformer' away", method="full", output="m")
    refused("is a model's folder", method="full", output="other")
    refused("is a model's folder", output="other/transformer")


def test_a_run_whose_checkpoints_were_deleted_keeps_its_loras_and_samples(project, refused):
    shutil.rmtree(project / "run/checkpoints")
    for name in ("lora.safetensors", "loras", "samples"):
        refused(f"move '{name}' away", **SAMPLES)
        (project / "run" / name).rename(project / name)
    assert run(project, **SAMPLES) == 0


def test_a_file_that_took_the_exports_place_is_kept(project, refused, monkeypatch):
    lora, real = project / "run/lora.safetensors", loop.learning_rate
    lora.write_bytes(b"another")
    refused("move 'lora.safetensors' away", steps=3)
    lora.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rate", lambda *args: lora.write_bytes(b"meanwhile") and real(*args))
        assert run(project, steps=3) == 2
    assert lora.read_bytes() == b"meanwhile"
    lora.unlink()
    assert run(project, steps=3) == 0


def test_a_full_run_replaces_its_own_export_but_not_one_that_was_edited(project, refused):
    assert run(project, method="full", output="full", steps=1) == 0
    (project / "full/transformer/notes.txt").write_text("good")
    assert run(project, method="full", output="full", steps=2) == 0
    refused("The base weights", method="full", output="full", steps=3, transformer="full/transformer")
    other_transformer().save_pretrained(project / "full/transformer")
    refused("move 'transformer' away", method="full", output="full", steps=3)


def test_an_index_that_is_not_a_caches_is_kept(project, refused):
    (project / "clips/index.json").write_text('["a.mov"]')
    refused("not the index of a cache", cache="clips")


def test_each_pruned_step_keeps_its_lora(project):
    second = load_file(project / "run/lora.safetensors")
    assert run(project, steps=4) == 0
    kept = sorted((project / "run/loras").iterdir())
    assert [x.name for x in kept] == [f"step-00000{step}.safetensors" for step in (1, 2, 3)]
    torch.testing.assert_close(load_file(kept[1]), second, rtol=0, atol=0)
    assert [x.name for x in (project / "run/checkpoints").iterdir()] == ["step-000004"]


@pytest.mark.parametrize("steps", [2, 3], ids=["finished", "resumed"])
def test_files_that_changed_under_their_names_are_named(project, refused, steps):
    write_film(project / "clips", 255 - pixels("a"), "a.mov")
    refused("The content of 'a.mov' has changed", steps=steps)
    files.write_transformer(project / "base.safetensors", other_transformer(), "fp32")
    (vae,) = project.glob("model/vae/*.safetensors")
    vae.write_bytes(vae.read_bytes()[:-4] + b"\1\2\3\4")
    refused("the transformer 'base.safetensors', the vae 'model/vae', 'a.mov' has changed", steps=steps)


def test_other_changes_need_more_steps_and_a_renamed_base_is_no_change(project, refused, capsys):
    (project / "base.safetensors").rename(project / "renamed.safetensors")
    assert run(project, transformer="renamed.safetensors") == 0
    assert "has finished already" in capsys.readouterr().out
    files.write_transformer(project / "new.safetensors", other_transformer(), "fp32")
    (project / "clips/a.txt").write_text("an egret")
    settings = {"transformer": "new.safetensors", "seed": 1}
    refused("has finished, with another seed and model and data", **settings)
    assert run(project, steps=3, **settings) == 0
    assert "with another seed and model and data than before" in capsys.readouterr().err


def test_a_finished_run_that_recorded_no_digests_goes_on(project):
    file = project / "run/checkpoints/step-000002/state.json"
    file.write_text(
        json.dumps({key: x for key, x in json.loads(file.read_text()).items() if key != "inputs"})
    )
    (project / "run/wan-sp-export.json").unlink()
    assert run(project, steps=3) == 0
    assert run(project, steps=4) == 0
