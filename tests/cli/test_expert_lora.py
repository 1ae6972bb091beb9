"""A LoRA that was trained for one expert, from the trainer to the command and back."""

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support import models
from support.training import write_clips, write_config
from wan_sp.cli import video_maker
from wan_sp.cli.main import main
from wan_sp.sp_backend.errors import InputError
from wan_sp.training.config import read_config
from wan_sp.training.run_spec import RunSpec


@pytest.fixture(scope="module")
def lora(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("expert")
    write_clips(home / "clips")
    settings = {"expert": "low", "steps": 1, "frames": 1, "lora_rank": 2, "learning_rate": 0.2}
    assert main(["train", str(write_config(home, folder("a14b"), **settings)), "--devices", "cpu"]) == 0
    return home / "run/lora.safetensors"


def generate(model, output, *flags):
    words = ["generate", "--model", model, "--prompt", "a heron takes off", "--output", output]
    words += ["--height", 48, "--width", 80, "--frames", 9, "--steps", 2, "--seed", 7]
    return main([str(word) for word in (*words, "--devices", "cpu", "--sp-degree", 1, *flags)])


def test_the_result_and_the_checkpoints_lora_record_the_expert(lora):
    for file in (lora, lora.parent / "checkpoints/step-000001" / lora.name):
        with safe_open(file, "pt") as stored:
            assert stored.metadata()["wan_sp.expert"] == "low"


def test_the_command_gives_it_to_that_expert_alone(folder, stock, lora, tmp_path, monkeypatch, capsys):
    oracle, written = stock("a14b"), []
    oracle.load_lora_weights(lora.parent, weight_name=lora.name, load_into_transformer_2=True)
    expected = oracle(**models.request("a14b")).frames[0].permute(0, 2, 3, 1) * 255
    by_keys = tmp_path / "keys.safetensors"
    save_file({f"transformer_2.{key}": x for key, x in load_file(lora).items()}, by_keys)

    monkeypatch.setattr(video_maker, "write_video", lambda file, frames, *_: written.append(list(frames)))
    for file in (lora, by_keys):
        assert generate(folder("a14b"), tmp_path / f"{file.stem}.mp4", "--lora", file) == 0
        found = torch.tensor(np.stack(written.pop())).float()
        models.assert_same(found, expected, 0.5 + 255 * models.TOLERANCE)
    assert generate(folder("a14b"), tmp_path / "out.mp4", "--high-noise-lora", lora) == 2
    assert "trained for the low-noise expert, not the high-noise one" in capsys.readouterr().err


def test_a_run_that_starts_from_it_trains_that_expert(folder, lora):
    def spec(kind, **settings):
        config = write_config(lora.parents[1], folder(kind), "again", init_lora=str(lora), **settings)
        return RunSpec.of(read_config(config))

    assert spec("a14b").expert == "transformer_2"
    assert spec("a14b").config == spec("a14b", expert="low").config
    assert spec("t2v").config.expert is None
    with pytest.raises(InputError, match="trained for the low-noise expert, not the high-noise one"):
        spec("a14b", expert="high")
