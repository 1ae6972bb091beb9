"""What scripts do to a pipeline, above all those in diffusers' Wan docs, done to one in a pool."""

import pytest
import torch
from diffusers.hooks import apply_group_offloading
from tqdm import tqdm

import wan_sp
from support import models
from support.matrix import exhaustive
from support.models import assert_same, distance, randn, request
from support.ranks import job
from wan_sp import WanSPError
from wan_sp.remote import model_runner

CPU = torch.device("cpu")
SHORT = {"num_frames": 5, "num_inference_steps": 2, "output_type": "latent"}


def short(pipe, **changes):
    return pipe(**request(**SHORT, **changes)).frames


@pytest.mark.parametrize("degree", [1, 2])
def test_a_script_for_a_gpu_runs_on_cpu_ranks_and_says_so(load, video, degree):
    pipe = load(degree=degree)
    with pytest.warns(UserWarning, match="stays there rather than on 'cuda'"):
        assert pipe.to("cuda") is pipe
    with pytest.warns(UserWarning, match="nothing to offload"):
        pipe.enable_model_cpu_offload()
    assert_same(short(pipe), video(**SHORT))


def test_a_cast_reaches_the_workers(load, stock):
    ours, theirs = (pipe.to(torch.float64) for pipe in (load(), stock()))
    assert ours.transformer.dtype == ours.vae.dtype == torch.float64
    assert_same(ours(**request()).frames, theirs(**request()).frames)


def test_autocast_reaches_the_workers(load, stock):
    inputs = models.transformer_inputs("t2v", 1, 3, 6, 10)
    pipes = load(), stock()
    with torch.no_grad():
        exact = pipes[1].transformer(**inputs).sample
        with torch.autocast("cpu", torch.bfloat16):
            ours, theirs = (pipe.transformer(**inputs).sample for pipe in pipes)
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert 1e-4 < distance(ours, exact) <= 2 * distance(theirs, exact)


def start_counting_set_ups(worker):
    real = model_runner.parallelize_transformer
    worker.set_ups, worker.patch = [], pytest.MonkeyPatch()
    worker.patch.setattr(
        model_runner, "parallelize_transformer", lambda *x, **y: worker.set_ups.append(1) or real(*x, **y)
    )


def stop_counting_set_ups(worker):
    worker.patch.undo()
    return len(worker.set_ups)


def test_a_worker_parallelizes_its_model_once_whichever_ranks_run_each_forward(ranks, load, stock):
    pool = ranks(2).pool
    pool.submit(*job(start_counting_set_ups), local=True).result()
    try:
        pipe = load()
        for scale in (5.0, 1.0, 5.0):  # On the CFG groups, on all the ranks, and on the groups again.
            assert_same(short(pipe, guidance_scale=scale), short(stock(), guidance_scale=scale))
    finally:
        counts = pool.submit(*job(stop_counting_set_ups), local=True).result()
    assert counts == [1, 1]


def tf32(worker):
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("allowed", [(True, False), (False, True)], ids=["changed", "the defaults again"])
def test_the_choice_of_tf32_reaches_the_workers(ranks, load, allowed):
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allowed
    load().vae.decode(randn(1, 16, 1, 1, 1))
    assert ranks(2).pool.submit(*job(tf32)).result() == [allowed] * 2


@models.needs_group_offload
def test_group_offloading_as_the_docs_do_it(load, video):
    transformer = models.transformer()
    transformer.enable_group_offload(CPU, CPU, offload_type="leaf_level")
    pipe = load(transformer=transformer)
    apply_group_offloading(pipe.text_encoder, CPU, CPU, offload_type="block_level", num_blocks_per_group=4)
    assert_same(short(pipe), video(**SHORT))
    pipe = load()
    pipe.transformer.enable_group_offload(torch.device("cuda"), offload_type="leaf_level", use_stream=True)
    assert_same(short(pipe), video(**SHORT))


@pytest.mark.exhaustive
def test_torch_compile_as_the_docs_do_it(ranks, load, video):
    pipe = load()
    with pytest.warns(UserWarning, match="applied to each block"):
        pipe.transformer = torch.compile(pipe.transformer, backend="eager", fullgraph=True)
    assert_same(short(pipe), video(**SHORT))
    assert ranks(2).pool.submit(*job(count_compiled), pipe.transformer.handle.key).result() == [2, 2]


def count_compiled(worker, key):
    return sum(block._compiled_call_impl is not None for block in worker.objects[key].blocks)


def lora(seed):
    layers = [
        f"transformer.blocks.{block}.{name}" for block in (0, 1) for name in ("attn1.to_q", "attn1.to_v")
    ]
    shapes = {"lora_A": (2, 48), "lora_B": (48, 2)}
    return {
        f"{layer}.{part}.weight": randn(*shape, seed=seed + index) / 3
        for index, layer in enumerate(layers)
        for part, shape in shapes.items()
    }


def test_loras_as_the_docs_use_them(load, stock):
    def steps(pipe):
        pipe.load_lora_weights(lora(0), adapter_name="first")
        yield short(pipe)
        pipe.load_lora_weights(lora(10), adapter_name="second")
        pipe.set_adapters(["first", "second"], [0.5, 0.8])
        assert pipe.get_active_adapters() == ["first", "second"]
        assert pipe.get_list_adapters() == {"transformer": ["first", "second"]}
        yield short(pipe)
        yield short(pipe, attention_kwargs={"scale": 0.3})
        pipe.delete_adapters("first")
        yield short(pipe)
        pipe.unload_lora_weights()
        yield short(pipe)

    results = list(zip(steps(load()), steps(stock()), strict=True))
    for ours, theirs in results:
        assert_same(ours, theirs)
    assert all(distance(theirs, results[-1][1]) > 1e-2 for _, theirs in results[:-1])


# The VAE.


@pytest.mark.filterwarnings("ignore:vae_split='halo' gains nothing")
@pytest.mark.parametrize(
    ("kind", "split"),
    [("flf2v", "rows"), ("5b-i2v", "cache"), exhaustive("flf2v", "halo"), exhaustive("5b-i2v", "off")],
)
def test_each_vae_split_gives_the_stock_video(load, video, kind, split):
    assert_same(load(kind, 3, vae_split=split)(**request(kind)).frames, video(kind))


@torch.no_grad()
def test_two_streams_at_once_keep_their_own_state(load, stock):
    vae, clips = load(vae_split="cache").vae, [randn(1, 16, 4, 2, 2, seed=seed) for seed in (0, 1)]
    streams = [wan_sp.stream_decode(vae, iter(clip.split(1, 2))) for clip in clips]
    for chunks, clip in zip(zip(*zip(*streams, strict=True), strict=True), clips, strict=True):
        assert_same(torch.cat(chunks, 2), stock().vae.decode(clip).sample)


@pytest.mark.filterwarnings("ignore:enable_tiling")
def test_tiling_and_slicing_give_the_stock_tiles(load, stock):
    pipes = load("a14b-i2v"), stock("a14b-i2v")
    for pipe in pipes:
        pipe.vae.enable_tiling(48, 48, 32, 32)
        pipe.vae.enable_slicing()
    assert_same(*(pipe(**request("a14b-i2v", num_frames=5)).frames for pipe in pipes))


def test_a_long_decode_shows_its_progress(load, monkeypatch, capsys):
    def at_once(**settings):
        return tqdm(**{**settings, "delay": 0})

    monkeypatch.setattr("wan_sp.models.vae.codec.tqdm", at_once)
    load()(**request())
    assert "VAE decode: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "method", "x", "message"),
    [
        ("t2v", "decode", torch.zeros(1, 48, 1, 2, 2), r"shape \(batch, 16, frames"),
        ("t2v", "encode", torch.zeros(1, 4, 1, 8, 8), r"shape \(batch, 3, frames"),
        ("t2v", "encode", torch.zeros(1, 3, 1, 4, 8), "multiples of 8"),
        ("5b", "encode", torch.zeros(1, 3, 1, 24, 16), "multiples of 16"),
        ("t2v", "decode", torch.zeros(1, 16, 0, 2, 2), "at least one frame"),
        ("t2v", "decode", torch.zeros(1, 16, 1, 2, 2).half(), r"use \.to\(vae.dtype\)"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_to_the_vae_leaves_the_pool_usable(ranks, load, stock, kind, method, x, message):
    vae, pids = load(kind).vae, ranks(2).pool.pids
    with pytest.raises(WanSPError, match=message):
        getattr(vae, method)(x)
    latents = randn(1, vae.config.z_dim, 1, 2, 2)
    assert_same(vae.decode(latents).sample, stock(kind).vae.decode(latents).sample.detach())
    assert ranks(2).pool.pids == pids
