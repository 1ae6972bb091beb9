import re

import av
import pytest
import torch

from wan_sp.cli import demo
from wan_sp.cli.main import main


@pytest.fixture(autouse=True)
def _short(ranks, monkeypatch):
    ranks(2)
    monkeypatch.setattr(demo, "_REQUEST", {**demo._REQUEST, "height": 32, "width": 48, "num_frames": 5})
    monkeypatch.setattr(demo, "_STEPS", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def test_it_compares_two_ranks_with_stock_and_says_that_the_weights_are_random(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path / "demo.mp4")]) == 0
    printed = capsys.readouterr().out
    assert "random weights" in printed
    assert float(re.search(r"Largest difference: (\S+)", printed)[1]) <= 1e-4
    assert re.search(r"Speed-up: \d+\.\d\dx", printed)
    with av.open(tmp_path / "demo.mp4") as container:
        assert container.streams.video[0].frames == 5


def test_it_fails_if_the_clips_differ(tmp_path, capsys, monkeypatch):
    clips = iter(torch.rand(2, 5, 3, 32, 48))
    monkeypatch.setattr(demo, "_time", lambda *_: (next(clips), 1.0))
    assert main(["demo", "--output", str(tmp_path / "demo.mp4")]) == 1
    assert "clips differ" in capsys.readouterr().err
