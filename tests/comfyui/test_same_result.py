"""The same graph, on the stock loaders and on ours, in one real ComfyUI."""

import pytest
import torch

from support.matrix import matrix
from testbed.comfyui.graphs import (
    EASY,
    ROPE,
    ROUTES,
    SLG,
    Ours,
    Parallelized,
    Stock,
    assert_differ,
    assert_same,
    conditioned,
    decode,
    latent,
    lora,
    patched,
    picture,
    sample,
    t2v,
    text,
    two_experts,
    vision,
)
from testbed.comfyui.server import Node

CHECKPOINT = Node("CheckpointLoaderSimple", ckpt_name="all in one.safetensors")
TILES = {"tile_size": 64, "overlap": 32, "temporal_size": 8, "temporal_overlap": 4}


def i2v(loaders, name="i2v", **inputs):
    inputs = {"start_image": picture(), "clip_vision_output": vision(1), **inputs}
    return sample(loaders.model(name), **conditioned("WanImageToVideo", loaders.vae(), **inputs))


def flf2v(loaders, name="flf2v", **inputs):
    ends = {"start_image": picture(1), "end_image": picture(2)}
    ends |= {"clip_vision_start_image": vision(1), "clip_vision_end_image": vision(2), **inputs}
    return sample(loaders.model(name), **conditioned("WanFirstLastFrameToVideo", loaders.vae(), **ends))


def five_b(loaders, start_image=None):
    vae, size = loaders.vae("wan2.2_vae"), {"width": 160, "height": 96, "length": 9, "batch_size": 1}
    empty = Node("Wan22ImageToVideoLatent", vae=vae, **size, start_image=start_image)
    return decode(vae, sample(loaders.model("5b"), latent_image=empty, sampler_name="uni_pc"))


def custom_sampler(loaders):
    model = loaders.model("t2v")
    return Node(
        "SamplerCustomAdvanced",
        noise=Node("RandomNoise", noise_seed=3),
        guider=Node("CFGGuider", model=model, positive=text(1), negative=text(2), cfg=4.0),
        sampler=Node("KSamplerSelect", sampler_name="dpmpp_2m"),
        sigmas=Node("BasicScheduler", model=model, scheduler="beta", steps=4, denoise=1.0),
        latent_image=latent(),
    )


def stacked_loras(model):
    strengths = {"strength_model": -0.7, "strength_clip": 1.0}
    both = Node(
        "LoraLoader", model=model, clip=Node("ProbeNoClip"), lora_name="style.safetensors", **strengths
    )
    return lora(lora(both), strength=0.3)


def phantom(loaders):
    inputs = conditioned("WanPhantomSubjectToVideo", loaders.vae(), images=picture(frames=2))
    node = inputs["positive"][0]
    return t2v(loaders, positive=node[0], negative=node[2], latent_image=node[3])


MASKED = Node("SetLatentNoiseMask", samples=latent(), mask=Node("ProbeMask", seed=0, frames=1))

CHANGES_TO_T2V = {
    "ModelSamplingSD3": patched("ModelSamplingSD3", shift=2.0),
    "SkipLayerGuidanceDiT": patched("SkipLayerGuidanceDiT", **SLG, scale=3.0, rescaling_scale=0.0),
    "SkipLayerGuidanceDiTSimple": patched("SkipLayerGuidanceDiTSimple", **SLG),
    "ScaleROPE": patched("ScaleROPE", **ROPE),
    "EasyCache": patched("EasyCache", **EASY),
    "LazyCache": patched("LazyCache", **EASY),
    "CFGZeroStar": patched("CFGZeroStar"),
    "CFGNorm": patched("CFGNorm", strength=0.9),
    "APG": patched("APG", eta=0.5, norm_threshold=5.0, momentum=0.2),
    "TCFG": patched("TCFG"),
    "RescaleCFG": patched("RescaleCFG", multiplier=1.0),
    "FreSca": patched("FreSca", scale_low=1.0, scale_high=1.25, freq_cutoff=1),
    "TemporalScoreRescaling": patched("TemporalScoreRescaling", tsr_k=0.5, tsr_sigma=1.0),
    "a noise mask": lambda x: t2v(x, latent_image=MASKED),
    "a wrapper of the forward": patched("ProbeMeddle", how="wrapper"),
    "stacked LoRAs from both loaders": lambda x: t2v(x, stacked_loras),
    "a LoRA that fits but for its patch embedding": lambda x: t2v(x, lambda m: lora(m, "distilled high")),
    "weight_dtype e4m3": lambda x: sample(x.model("t2v", "fp8_e4m3fn")),
    "weight_dtype e5m2": lambda x: sample(x.model("t2v", "fp8_e5m2")),
    "a plain fp8 file": lambda x: sample(x.model("plain fp8")),
    "a plain fp8 file as the other fp8": lambda x: sample(x.model("plain fp8", "fp8_e5m2")),
    "reference frames along time": phantom,
    "a header that changes the model": lambda x: sample(x.model("other eps")),
}
CASES = {
    "text-to-video": lambda x: decode(x.vae(), t2v(x)),
    **CHANGES_TO_T2V,
    "the same model again, unchanged": lambda x: t2v(x, seed=8),
    "NAGuidance, which Wan ignores": patched("NAGuidance", nag_scale=5.0, nag_alpha=0.5, nag_tau=1.5),
    "UNetTemporalAttentionMultiply, which Wan ignores": patched(
        "UNetTemporalAttentionMultiply",
        self_structural=1.0,
        self_temporal=1.0,
        cross_structural=1.2,
        cross_temporal=1.3,
    ),
    "a patch for other models": patched("PerturbedAttentionGuidance", scale=2.0),
    "a LoRA of another size": lambda x: t2v(x, lambda model: lora(model, "other size")),
    "odd latent sizes": lambda x: t2v(x, latent_image=latent(2, 5, 7)),
    "one token": lambda x: t2v(x, latent_image=latent(1, 1, 2)),
    "a batch": lambda x: t2v(x, latent_image=latent(batch=2)),
    "SamplerCustomAdvanced": custom_sampler,
    "image-to-video, a batch": lambda x: i2v(x, batch_size=2),
    "image-to-video, a prompt over 512 tokens": lambda x: i2v(x, tokens=600),
    "image-to-video, no CLIP vision": lambda x: i2v(x, clip_vision_output=None),
    "first and last frame, one CLIP image": lambda x: flf2v(x, clip_vision_end_image=None),
    "first and last frame on an image-to-video model": lambda x: flf2v(x, "i2v"),
    "two experts": two_experts,
    "the older scaled fp8": lambda x: i2v(x, "high"),
    "the newer scaled fp8": lambda x: i2v(x, "low"),
    "scaled fp8 with a weight_dtype": lambda x: sample(x.model("high", "fp8_e4m3fn")),
    "5B": five_b,
    "5B with a start image": lambda x: five_b(x, picture(height=96, width=160)),
    "our VAE beside a stock model": lambda x: decode(x.vae(), t2v(Stock())),
    **{
        f"VAEDecode by {split}": lambda x, split=split: decode(x.vae(split=split), latent(5, 3, 4))
        for split in ("rows", "cache", "off")
    },
    "VAEDecode by halo": lambda x: decode(x.vae(split="halo"), latent(44, 1, 2)),
    "VAEEncodeTiled": lambda x: Node("VAEEncodeTiled", vae=x.vae(), pixels=picture(frames=13), **TILES),
    "a checkpoint's VAE": lambda x: decode(x.parallelize_vae(CHECKPOINT[2]), latent()),
    "H3's VAE": lambda x: decode(x.vae("h3"), latent(2, 5, 7, channels=24)),
    "VAEDecodeTiled, 2.2": lambda x: Node(
        "VAEDecodeTiled", vae=x.vae("wan2.2_vae"), samples=latent(2, 3, 5, channels=48), **TILES
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CHANGES_TO_T2V)
def test_ignoring_a_change_would_be_noticed(stock_twice, case):
    assert_differ(stock_twice(CASES[case])[0], stock_twice(t2v)[0])


@matrix(every=2, case=CASES, route=ROUTES)
def test_three_ranks_give_the_stock_result(assert_parity, case, route):
    assert_parity(CASES[case], route)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_stock_result(server, stock, case):
    assert_same(server.run(CASES[case](Ours(2))), stock(CASES[case]))
    assert len(server.workers) == 2


@pytest.mark.parametrize("placement", ["shard", "offload"])
def test_streamed_weights_serve_loras_casts_and_skipped_blocks(server, stock, placement):
    def graph(loaders):
        model = Node("SkipLayerGuidanceDiTSimple", model=loaders.model("t2v", "fp8_e4m3fn"), **SLG)
        return t2v(loaders, lora, latent_image=sample(model), denoise=0.5)

    assert_same(server.run(graph(Ours(3, weight_placement=placement))), stock(graph))


@pytest.mark.parametrize("way", ["settings", "ModelComputeDtype"])
def test_in_bf16_we_are_as_near_to_fp32_as_stock_is(server, stock, way):
    in_bf16 = patched("ModelComputeDtype", dtype="bf16")
    ours = server.run(t2v(Ours(3, compute_dtype="bf16")) if way == "settings" else in_bf16(Ours(3)))
    assert 1e-3 < (ours - stock(t2v)).abs().mean() < 2 * (stock(in_bf16) - stock(t2v)).abs().mean()


@pytest.mark.parametrize(
    ("case", "attentions"),
    [("EasyCache", 4), ("LazyCache", 4), ("a skipped block", 3), ("ModelSamplingSD3", 6)],
)
def test_what_is_skipped_costs_the_workers_nothing(server, case, attentions):
    """Three steps of two passes. The caches need two steps to learn from."""
    skipping = patched("SkipLayerGuidanceDiTSimple", **SLG | {"double_layers": "1"})
    ours = Ours(2, cfg_parallel="off")
    server.run(t2v(ours, seed=1))
    server.ask_workers("count_attentions")
    server.run(CASES.get(case, skipping)(ours))
    assert server.ask_workers("count_attentions") == [attentions] * 2


def test_at_degree_one_the_node_hands_the_model_on(server, stock):
    def graph(loaders):
        return t2v(loaders, lora, seed=11)

    expected, workers = stock(graph), server.workers
    assert torch.equal(server.run(graph(Parallelized(1))), expected)
    assert server.workers <= workers


def test_with_no_settings_one_device_simply_works(server, stock):
    assert_same(server.run(two_experts(Ours())), stock(two_experts))
    assert len(server.workers) == 1
