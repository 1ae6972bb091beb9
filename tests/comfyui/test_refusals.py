"""What cannot be done shows as one sentence on a node, and the server goes on."""

import pytest

from support.comfyui.graphs import (
    Ours,
    Stock,
    assert_same,
    decode,
    latent,
    lora,
    patched,
    sample,
    t2v,
    text,
)
from support.comfyui.server import Node, NodeError

OURS = Ours(2)
MODEL, SETTINGS, VAE = "WanSPModelLoader", "WanSPSettings", "WanSPVAELoader"


def meddled(how):
    return patched("ProbeMeddle", how=how)(OURS)


def merged(first, second):
    return sample(Node("ModelMergeSimple", model1=first.model("t2v"), model2=second.model("t2v"), ratio=0.5))


def hooked():
    strengths = {"strength_model": 1.0, "strength_clip": 0.0}
    hooks = Node("CreateHookLora", lora_name="style.safetensors", **strengths)
    area = {"strength": 1.0, "set_cond_area": "default"}
    return t2v(OURS, positive=Node("ConditioningSetProperties", cond_NEW=text(1), hooks=hooks, **area))


CASES = {
    "a VAE as the model": (sample(OURS.model("a vae")), MODEL, "holds a Wan VAE, not a Wan transformer"),
    "a LoRA as the model": (sample(OURS.model("a lora")), MODEL, "holds a LoRA"),
    "a file cut short": (sample(OURS.model("cut short")), MODEL, "download it again"),
    "VACE": (sample(OURS.model("vace")), MODEL, "such as VACE"),
    "a causal model": (sample(OURS.model("causal")), MODEL, "a variant of Wan"),
    "a header that changes the model": (sample(OURS.model("other eps")), MODEL, "a variant of Wan"),
    "a model as the VAE": (decode(OURS.vae("a model"), latent()), VAE, "not a Wan VAE"),
    "a halo for another split": (decode(OURS.vae(halo_latents=3), latent()), VAE, "has no effect"),
    "an impossible degree": (t2v(Ours(1000)), SETTINGS, "lower sp_degree"),
    "a degree and devices that differ": (t2v(Ours(3, devices="cpu, cpu")), SETTINGS, "one device per rank"),
    "a GPU that is not there": (t2v(Ours(0, devices="0,1")), SETTINGS, "PyTorch sees none"),
    "an unknown device": (t2v(Ours(2, devices="gpu")), SETTINGS, "'gpu' is not known"),
    "a kernel that is not installed": (t2v(Ours(2, attention_backend="sage")), MODEL, "sageattention"),
    "the other VAE's latents": (decode(OURS.vae(), latent(channels=48)), "VAEDecode", "16"),
    "another text encoder": (t2v(OURS, positive=text(1, width=768)), "KSampler", "UMT5-XXL"),
    "a LoRA of another size": (t2v(OURS, lambda m: lora(m, "other size")), "LoraLoaderModelOnly", "size"),
    "DoRA": (t2v(OURS, lambda m: lora(m, "dora")), "LoraLoaderModelOnly", "A DoRA LoRA"),
    "LoKr": (t2v(OURS, lambda m: lora(m, "lokr")), "LoraLoaderModelOnly", "LoKr"),
    "a bypass LoRA": (
        patched("LoraLoaderBypassModelOnly", lora_name="style.safetensors", strength_model=1.0)(OURS),
        "LoraLoaderBypassModelOnly",
        "Reaching into",
    ),
    "a hook LoRA": (hooked(), "KSampler", "given as a hook"),
    "merging into ours": (merged(OURS, Stock()), "ModelMergeSimple", "Merging models"),
    "merging from ours": (merged(Stock(), OURS), "ModelMergeSimple", "Merging models"),
    "ModelSave": (Node("ModelSave", model=OURS.model("t2v"), filename_prefix="a"), "ModelSave", "Saving"),
    "VAESave": (Node("VAESave", vae=OURS.vae(), filename_prefix="a"), "VAESave", "Saving"),
    "TorchCompileModel": (patched("TorchCompileModel", backend="inductor")(OURS), "KSampler", "TorchCompile"),
    "a patch for other models": (
        patched("PerturbedAttentionGuidance", scale=2.0)(OURS),
        "KSampler",
        "PerturbedAttentionGuidance",
    ),
    "conditioning that we do not pass on": (
        t2v(OURS, positive=Node("ProbeContextLatents", conditioning=text(1), latent=latent())),
        "KSampler",
        "'context_latents'",
    ),
    "a patch inside the blocks": (meddled("patch"), "KSampler", "'attn2_patch' (Guide)"),
    "a replaced block": (meddled("block"), "KSampler", "('double_block', 1) (Guide)"),
    "an unknown option": (meddled("option"), "KSampler", "'enable_teacache'"),
    "an attention override": (meddled("attention"), "KSampler", "set attention_backend"),
    "an object patch": (meddled("object"), "ProbeMeddle", "blocks.0.self_attn.forward"),
    "a layer": (meddled("layer"), "ProbeMeddle", "'blocks'"),
    "a replaced method": (meddled("method"), "ProbeMeddle", "'forward_orig'"),
    "a weight wrapper": (meddled("weight"), "ProbeMeddle", "head.head.weight"),
    "an injection": (meddled("injection"), "ProbeMeddle", "'theirs'"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_by_name_on_the_node(server, case):
    graph, node, words = CASES[case]
    with pytest.raises(NodeError) as raised:
        server.wait(server.queue(graph.prompt())) if "Save" in graph.kind else server.run(graph)
    error = raised.value
    assert (error.node, error.kind.partition(".")[0]) == (node, "wan_sp"), error
    assert words in error.message
    assert "\n" not in error.message
    assert len(error.message.replace(str(server.base), "")) < 300


def test_the_same_model_is_right_after_a_refusal(server, stock):
    expected = stock(t2v)
    with pytest.raises(NodeError):
        server.run(t2v(OURS, lambda model: Node("ProbeMeddle", model=lora(model), how="block")))
    assert_same(server.run(t2v(OURS)), expected)
