"""Folders of videos that 191afd5 wrote still resume.

It wrote the samples by running `COMMANDS` in `batch-191afd5`, after `write_inputs`. They record the toy's
weights, so they must be written again if the toy is.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from wan_sp.cli.main import main
from wan_sp.tools.tiny_models import TOY

COMMANDS = {
    "videos": "--prompts prompts.txt --count 2 --frames 5 --lora lora.safetensors:0.5",
    "pictures": "--prompt blue --count 1 --frames 1",
    "streamed": "--prompt blue --count 1 --frames 5 --causal --transformer causal "
    "--image pictures/0001-seed10001.png",
}


def write_inputs():
    Path("prompts.txt").write_text("# the toy's own\na red ball moves right\n")
    shutil.copytree(TOY / "causal", "causal")
    down = (torch.arange(4096 * 96) % 7).view(4096, 96) / 1e4  # Large enough to have been sampled.
    layer = "transformer.blocks.0.attn1.to_q"
    save_file(
        {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": down.T.contiguous()}, "lora.safetensors"
    )


def generate(name, more="--seed 10001"):
    flags = f"--height 32 --width 32 --steps 2 --devices cpu --output {name} {COMMANDS[name]} {more}"
    return main(["generate", "--model", str(TOY), *flags.split()])


def files(name):
    return {file.name: file.read_bytes() for file in Path(name).iterdir()}


@pytest.fixture(autouse=True)
def _samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("191afd5") / "batches", tmp_path / "samples"))
    write_inputs()


@pytest.mark.parametrize("name", COMMANDS)
def test_nothing_is_made_again(name, capsys):
    before = files(name)
    assert generate(name, "") == 0
    assert "already. For more" in capsys.readouterr().out
    assert files(name) == before


def test_what_is_missing_or_has_changed_is_made(capsys):
    before = files("pictures")
    assert generate("pictures", "--count 2") == 0
    assert files("pictures").keys() - before.keys() == {"0001-seed10002.png", "0001-seed10002.png.json"}
    assert generate("pictures", "--guidance 2") == 0
    assert "0001-seed10001.png (another guidance)" in capsys.readouterr().err
    assert files("pictures").items() > before.items()
