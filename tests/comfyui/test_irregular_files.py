"""Files that are not as a library would write them, on our loaders."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from testbed.comfyui.graphs import Ours, assert_same, decode, sample
from testbed.comfyui.server import NodeError

OURS = Ours(3)


def derive(server, source, name, extra=None, config=None):
    """Save a copy of a file with more tensors, or with changes to the config in its header."""
    path = server.base / "models" / f"{source}.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    if config:
        metadata = {
            "config": json.dumps({"transformer": json.loads(metadata["config"])["transformer"] | config})
        }
    save_file(load_file(path) | (extra or {}), path.with_stem(name), metadata)
    return path.with_stem(name)


def test_unused_tensors_leave_the_stock_result(server, stock):
    extra = {"blocks.0.to_gate_compress.weight": torch.ones(96, 96), "model_sampling.sigmas": torch.ones(9)}
    derive(server, "diffusion_models/t2v", "with gates", extra)
    derive(server, "vae/wan_2.1_vae", "with a loss", {"loss.logvar": torch.ones(1)})

    def graph(loaders):
        return decode(loaders.vae("with a loss"), sample(loaders.model("with gates")))

    assert_same(server.run(graph(OURS)), stock(graph))


def test_unaligned_data_and_trailing_bytes(server, stock):
    path = derive(server, "diffusion_models/t2v", "shifted")
    raw = path.read_bytes()
    size = int.from_bytes(raw[:8], "little")
    path.write_bytes(
        (size + 1).to_bytes(8, "little") + raw[8 : 8 + size] + b" " + raw[8 + size :] + bytes(64)
    )
    assert_same(server.run(sample(OURS.model("shifted"))), stock(lambda x: sample(x.model("t2v"))))


@pytest.mark.parametrize(
    ("name", "extra", "config", "words"),
    [
        ("talks", {"audio_proj.proj1.weight": torch.ones(2, 2)}, None, "MultiTalk or InfiniteTalk"),
        ("endless", None, {"num_layers": 10**8}, "declares num_layers=100000000"),
    ],
)
def test_what_cannot_be_run_is_named(server, name, extra, config, words):
    derive(server, "diffusion_models/vace", name, extra, config)
    with pytest.raises(NodeError) as raised:
        server.run(sample(OURS.model(name)))
    assert words in raised.value.message
