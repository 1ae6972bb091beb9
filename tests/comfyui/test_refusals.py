"""What cannot be done shows as one sentence on a node, and the server goes on."""

import itertools
import shutil
import uuid

import pytest

from support.comfyui.changes import with_patch
from support.matrix import matrix
from testbed.comfyui.graphs import (
    Ours,
    Parallelized,
    Stock,
    assert_differ,
    assert_same,
    decode,
    latent,
    moved_last,
    pack,
    patched,
    sample,
    t2v,
    text,
)
from testbed.comfyui.server import NodeError

OURS = Ours(3)
MODEL, SETTINGS, VAE = "WanSPModelLoader", "WanSPSettings", "WanSPVAELoader"
PACK = "Patch-Pack"

# The patch, and what its refusal may name in place of the pack's folder.
PATCHES = {
    "override_that_keeps_state": "blend_with_last",
    "replaced_attention_that_keeps_state": "count_calls",
    "override_that_mixes_heads": "roll_heads",
    "lock_in_the_model": "under_lock",
    "socket_in_the_model": "ask_socket",
    "weight_edited_by_the_node": "blocks.1.ffn.0.weight",
    "weight_written_in_the_forward": "decay_weight",
    "raw_kernel_in_the_feed_forward": "through_pointer",
    "block_run_by_a_wrapper": "run_a_block",
}
MAY_BE_RIGHT = {"override_that_mixes_heads", "raw_kernel_in_the_feed_forward"}

CASES = {
    "a VAE as the model": (sample(OURS.model("a vae")), MODEL, "holds a Wan VAE, not a Wan transformer"),
    "a LoRA as the model": (sample(OURS.model("a lora")), MODEL, "holds a LoRA"),
    "a file cut short": (sample(OURS.model("cut short")), MODEL, "download it again"),
    "a model as the VAE": (decode(OURS.vae("a model"), latent()), VAE, "not a VAE"),
    "a halo for another split": (decode(OURS.vae(halo_latents=3), latent()), VAE, "has no effect"),
    "an impossible degree": (t2v(Ours(1000)), SETTINGS, "lower sp_degree"),
    "a degree and devices that differ": (t2v(Ours(3, devices="cpu, cpu")), SETTINGS, "one device per rank"),
    "a GPU that is not there": (t2v(Ours(0, devices="0,1")), SETTINGS, "PyTorch sees none"),
    "an unknown device": (t2v(Ours(2, devices="gpu")), SETTINGS, "'gpu' is not known"),
    "a kernel that is not installed": (t2v(Ours(3, attention_backend="sage")), MODEL, "sageattention"),
    "the other VAE's latents": (decode(OURS.vae(), latent(channels=48)), "VAEDecode", "16"),
    "another text encoder": (t2v(OURS, positive=text(1, width=768)), "KSampler", "UMT5-XXL"),
    "CUDA graphs": (patched("TorchCompileModel", backend="cudagraphs")(OURS), "KSampler", "'cudagraphs'"),
    "one graph for a block": (patched("ProbeMeddle", how="fullgraph")(OURS), "KSampler", "'fullgraph'"),
    "a model that cannot be reloaded": (
        sample(OURS.parallelize(pack(Stock().model("t2v"), "forget_the_file"))),
        "WanSPParallelize",
        "load",
    ),
}
SEEDS = itertools.count(200)
"""A new seed makes ComfyUI run the sampler again."""


def assert_one_line(server, error, node, *any_of_these_words):
    assert (error.node, error.kind.partition(".")[0]) == (node, "wan_sp"), error
    assert any(words in error.message for words in any_of_these_words), error
    assert "\n" not in error.message
    assert len(error.message.replace(str(server.base), "")) < 300


def copy_of_t2v(server):
    """The name of a new file, for a patch that spoils the weights which ComfyUI has loaded."""
    original, name = server.base / "models/diffusion_models/t2v.safetensors", uuid.uuid4().hex
    shutil.copy(original, original.with_stem(name))
    return name


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", PATCHES)
def test_ignoring_a_refused_patch_would_be_noticed(server, stock, how):
    assert_differ(stock(with_patch(how, copy_of_t2v(server))), stock(t2v))


@matrix(how=PATCHES, route=["node first", "node last"])
def test_a_patch_is_refused_by_name_and_the_same_workers_go_on(server, stock_twice, how, route):
    seed, ours = next(SEEDS), Parallelized(3)
    expected = server.run(t2v(Stock(), seed=seed))
    right = stock_twice(with_patch(how)) if how in MAY_BE_RIGHT else None
    server.run(t2v(ours, seed=next(SEEDS)))
    workers = server.workers

    graph = with_patch(how, copy_of_t2v(server) if how == "weight_edited_by_the_node" else "t2v")(ours)
    try:
        results = server.run_twice(moved_last(graph) if route == "node last" else graph)
    except NodeError as error:
        assert_one_line(server, error, "KSampler", PACK, PATCHES[how])
    else:
        assert how in MAY_BE_RIGHT, "It was not refused."
        assert_same(results, right)

    assert_same(server.run(t2v(ours, seed=seed)), expected)
    assert server.workers == workers


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_by_name_on_the_node(server, case):
    graph, node, words = CASES[case]
    with pytest.raises(NodeError) as raised:
        server.wait(server.queue(graph.prompt())) if "Save" in graph.kind else server.run(graph)
    assert_one_line(server, raised.value, node, words)
