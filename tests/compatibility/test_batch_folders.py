"""The batch folders of earlier releases still resume.

They record the toy's weights, so they must be written again if the toy is.
"""

import shutil
from pathlib import Path

import pytest
from compatibility.releases import RELEASES
from compatibility.scenarios import BATCHES, generate, write_batch_inputs

WITH_BATCHES = [release for release in RELEASES if release.name != "e1fdc50"]  # It had no --prompts.


def files(name):
    return {file.name: file.read_bytes() for file in Path(name).iterdir()}


@pytest.fixture(autouse=True, params=WITH_BATCHES, ids=lambda folder: folder.name)
def _samples(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param / "batches", tmp_path / "samples"))
    write_batch_inputs()


@pytest.mark.parametrize("name", BATCHES)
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
