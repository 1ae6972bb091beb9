"""What cannot be done shows as one sentence on a node, and the server goes on."""

import pytest

from testbed.comfyui.graphs import (
    Ours,
    decode,
    latent,
    patched,
    sample,
    t2v,
    text,
)
from testbed.comfyui.server import NodeError

OURS = Ours(3)
MODEL, SETTINGS, VAE = "WanSPModelLoader", "WanSPSettings", "WanSPVAELoader"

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
}


def assert_one_line(server, error, node, *any_of_these_words):
    assert (error.node, error.kind.partition(".")[0]) == (node, "wan_sp"), error
    assert any(words in error.message for words in any_of_these_words), error
    assert "\n" not in error.message
    assert len(error.message.replace(str(server.base), "")) < 300


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_by_name_on_the_node(server, case):
    graph, node, words = CASES[case]
    with pytest.raises(NodeError) as raised:
        server.wait(server.queue(graph.prompt())) if "Save" in graph.kind else server.run(graph)
    assert_one_line(server, raised.value, node, words)
