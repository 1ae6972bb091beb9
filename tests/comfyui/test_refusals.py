"""What cannot be done shows as one sentence on a node, and the server goes on."""

import pytest

from support.comfyui.graphs import (
    Ours,
    Stock,
    assert_same,
    conditioned,
    controlled,
    decode,
    latent,
    lora,
    patched,
    picture,
    sample,
    t2v,
    text,
)
from support.comfyui.server import Node, NodeError

OURS = Ours(2)
MODEL, SETTINGS, VAE = "WanSPModelLoader", "WanSPSettings", "WanSPVAELoader"
VARIANTS = ("Animate", "S2V", "HuMo", "Fun Camera", "SCAIL", "WanDancer", "Fun Control")


def meddled(how):
    return patched("ProbeMeddle", how=how)(OURS)


def merged(first, second):
    return sample(Node("ModelMergeSimple", model1=first.model("t2v"), model2=second.model("t2v"), ratio=0.5))


def hooked():
    strengths = {"strength_model": 1.0, "strength_clip": 0.0}
    hooks = Node("CreateHookLora", lora_name="style.safetensors", **strengths)
    area = {"strength": 1.0, "set_cond_area": "default"}
    return t2v(OURS, positive=Node("ConditioningSetProperties", cond_NEW=text(1), hooks=hooks, **area))


def with_camera():
    inputs = {"model_patch": Node("ProbeCameraPatch"), "vae": OURS.vae(), "render_video": picture(frames=9)}
    return patched("WanUni3CControlnetApply", **inputs, strength=1.0, start_percent=0.0, end_percent=1.0)(
        OURS
    )


def talking():
    speech = Node("ProbeSpeech")
    inputs = {"model": OURS.model("i2v"), "model_patch": speech[0], "audio_encoder_output_1": speech[1]}
    inputs |= {
        "mode": "single_speaker",
        "start_image": picture(),
        "motion_frame_count": 9,
        "audio_scale": 1.0,
    }
    inputs |= {"positive": text(1), "negative": text(2), "width": 80, "height": 48, "length": 9}
    node = Node("WanInfiniteTalkToVideo", vae=OURS.vae(), **inputs)
    return sample(node[0], positive=node[1], negative=node[2], latent_image=node[3])


CASES = {
    "a VAE as the model": (sample(OURS.model("a vae")), MODEL, "holds a Wan VAE, not a Wan transformer"),
    "a LoRA as the model": (sample(OURS.model("a lora")), MODEL, "holds a LoRA"),
    "a file cut short": (sample(OURS.model("cut short")), MODEL, "download it again"),
    **{name: (sample(OURS.model(name)), MODEL, f"a variant of Wan ({name}") for name in VARIANTS},
    "VACE that its header denies": (sample(OURS.model("vace, said to be plain")), MODEL, "a variant of Wan"),
    "VACE that its header cuts": (sample(OURS.model("vace, said to be short")), MODEL, "a variant of Wan"),
    "a header that denies CLIP vision": (
        sample(OURS.model("i2v, said to be t2v")),
        MODEL,
        "a variant of Wan",
    ),
    "a control of another length": (
        sample(OURS.model("vace"), **controlled(OURS, {}) | {"latent_image": latent(4)}),
        "KSampler",
        "control has (3, 6, 10) latent frames, rows and columns, and the video (4, 6, 10)",
    ),
    "FlowRVS": (sample(OURS.model("flow rvs")), MODEL, "a variant of Wan"),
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
    "CUDA graphs": (patched("TorchCompileModel", backend="cudagraphs")(OURS), "KSampler", "'cudagraphs'"),
    "one graph for a block": (meddled("fullgraph"), "KSampler", "'fullgraph'"),
    "Uni3C": (with_camera(), "KSampler", "WanUni3CCnetPatch"),
    "InfiniteTalk": (talking(), "KSampler", "'audio_embeds'"),
    "NAGuidance": (
        patched("NAGuidance", nag_scale=5.0, nag_alpha=0.5, nag_tau=1.5)(OURS),
        "KSampler",
        "NAGuidance",
    ),
    "Bernini": (
        t2v(OURS, **conditioned("BerniniConditioning", OURS.vae(), source_video=picture(frames=9))),
        "KSampler",
        "'context_latents'",
    ),
    "a patch for other models": (
        patched("PerturbedAttentionGuidance", scale=2.0)(OURS),
        "KSampler",
        "PerturbedAttentionGuidance",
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
