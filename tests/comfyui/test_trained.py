"""The command on our version floors, and what it trains in stock ComfyUI."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from support.films import write_film
from support.processes import python
from testbed.comfyui.graphs import Stock, assert_differ, assert_same, lora, sample

SAVE_PIPELINE = """
from diffusers import WanPipeline
from wan_sp.tools import tiny_models
tiny_models.TEXT_WIDTH = 4096
parts = {"transformer": tiny_models.transformer(attention_head_dim=24), "vae": tiny_models.vae()}
WanPipeline(**parts, **tiny_models.text_components()).save_pretrained("model")
"""
CONFIG = """model = "model"\ndata = "clips"\noutput = "run"\nheight = 48\nwidth = 80\nframes = 9
steps = {steps}\nbatch_size = 2\nlearning_rate = 1e-2\nlora_rank = 4\nlora_alpha = 8\ntransformer = '{base}'
causal = true\nblock_frames = 2"""


@pytest.fixture
def run(base, tmp_path):
    (tmp_path / "wan_sp").symlink_to(base / "custom_nodes/wan-sp")
    paths = [str(tmp_path), str(Path(sys.prefix, "for-command")), os.environ["PYTHONPATH"]]
    env = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    return lambda *words: python(*words, cwd=tmp_path, env=env)


@pytest.mark.exhaustive
def test_a_lora_that_was_sharded_and_resumed_works_in_the_stock_nodes(server, base, run, tmp_path):
    original = base / "models/diffusion_models/t2v.safetensors"
    run("-c", SAVE_PIPELINE)
    (tmp_path / "clips").mkdir()
    for frames in (5, 9):
        pixels = np.random.default_rng(0).integers(0, 256, (frames, 48, 80, 3), np.uint8)
        write_film(tmp_path / "clips", pixels, f"{frames}.mov").with_suffix(".txt").write_text("noise")
    for steps, degree in ((1, 1), (2, 2)):
        (tmp_path / "run.toml").write_text(CONFIG.format(steps=steps, base=original))
        run("-m", "wan_sp", "train", "run.toml", "--sp-degree", degree, "--devices", "cpu")

    trained = load_file((tmp_path / "run/lora.safetensors").rename(base / "models/loras/ours.safetensors"))
    merged = load_file(original)
    for key in [key for key in trained if ".lora_A." in key]:
        name = key.removeprefix("diffusion_model.").replace(".lora_A", "")
        merged[name] = merged[name] + trained[key.replace("lora_A", "lora_B")] @ trained[key]
    assert len(trained) == 3 * 10 * 2
    save_file(merged, original.with_stem("merged"), {"config": '{"transformer": {"num_heads": 4}}'})
    adapted = server.run(sample(lora(Stock().model("t2v"), "ours")))
    assert_same(adapted, server.run(sample(Stock().model("merged"))))
    assert_differ(adapted, server.run(sample(Stock().model("t2v"))))


def test_the_toy_opens_and_streams(run, tmp_path):
    toy = tmp_path / "wan_sp/pipelines/toy"
    words = ["--model", toy, "--transformer", toy / "causal", "--causal", "--prompt", "a red ball moves up"]
    done = run(
        "-m", "wan_sp", "generate", *words, "--height", 64, "--width", 64, "--frames", 18, "--steps", 2
    )
    assert "not trained" not in done.stderr
    assert (tmp_path / "out.mp4").exists()
