import re

import av
import numpy as np
import pytest
import shapes
import torch

from wan_sp.cli import demo
from wan_sp.cli.main import main


@pytest.fixture(autouse=True)
def _short(ranks, monkeypatch):
    ranks(2)
    monkeypatch.setattr(demo, "_REQUEST", {**demo._REQUEST, "height": 32, "width": 48, "num_frames": 5})
    monkeypatch.setattr(demo, "_STEPS", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def test_it_draws_the_prompt_compares_with_stock_and_says_that_it_is_a_toy(tmp_path, monkeypatch, capsys):
    scene = shapes.HELD_OUT[3]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wan-sp-demo.mp4").write_text("earlier")
    assert main(["demo", "--prompt", f"{scene.caption.title()}."]) == 0
    assert (tmp_path / "wan-sp-demo.mp4").read_text() == "earlier"
    printed = capsys.readouterr().out
    assert "This is a toy" in printed
    assert "random weights" in printed
    assert [float(x) <= 1e-4 for x in re.findall(r"difference from stock diffusers: (\S+)", printed)] == [
        True
    ] * 2
    assert re.search(r"Speed-up: \d+\.\d\dx", printed)
    with av.open(tmp_path / "wan-sp-demo-2.mp4") as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert shapes.judge(frames[:, 2::4, 2::4]) == (scene.colour, scene.direction)


def test_a_prompt_that_the_toy_cannot_know_is_refused(tmp_path, capsys):
    assert main(["demo", "--prompt", "a heron takes off", "--output", str(tmp_path / "demo.mp4")]) == 2
    assert "ball|square" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_it_fails_if_the_clips_differ(tmp_path, capsys, monkeypatch):
    clips = iter(torch.rand(2, 5, 3, 32, 48))
    monkeypatch.setattr(demo, "_time", lambda *_: (next(clips), 1.0))
    assert main(["demo", "--output", str(tmp_path / "demo.mp4")]) == 1
    assert "clips differ" in capsys.readouterr().err
