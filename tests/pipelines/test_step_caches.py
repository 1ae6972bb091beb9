"""diffusers' step caches, against the same cache in one stock process."""

import os
import signal

import diffusers
import pytest
import torch
from diffusers.hooks import apply_first_block_cache

import wan_sp
from support import models
from support.caches import CACHES, STEPS, enable
from support.matrix import exhaustive
from support.models import assert_same, distance, request
from testbed import faults


def latents(pipe, kind="t2v", **changes):
    return pipe(**request(kind, num_inference_steps=STEPS, output_type="latent", **changes)).frames


def counted(model):
    """Grows with each self-attention that the last block really computes."""
    calls = []
    model.blocks[-1].attn1.norm_q.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.fixture(scope="module")
def oracle(stock):
    made = {}

    def run(name, kind="t2v"):
        if (name, kind) not in made:
            pipe = stock(kind)
            calls = counted(pipe.transformer)
            made[name, kind] = latents(enable(pipe, name) if name else pipe, kind), len(calls)
            if name:  # It skips some steps and not others, and that shows.
                assert 2 < len(calls) < 2 * STEPS
                assert distance(made[name, kind][0], run(None, kind)[0]) > 1e-3
        return made[name, kind]

    return run


@pytest.mark.parametrize("name", [x if n % 2 == 0 else exhaustive(x) for n, x in enumerate(CACHES)])
def test_workers_skip_what_stock_skips(ranks, load, oracle, name):
    pool, pipe = ranks(3).pool, enable(load(degree=3), name)
    expected, attentions = oracle(name)
    pool.submit(faults.count_attentions, local=True).result()
    assert_same(latents(pipe), expected)
    assert pool.submit(faults.count_attentions, local=True).result() == [attentions] * 3
    assert pipe.transformer.is_cache_enabled
    pipe.transformer.disable_cache()
    assert_same(latents(pipe), oracle(None)[0])


def on_own_ranks(mesh, folder, name, kind, is_early):
    stock = models.stock_class(kind).from_pretrained(folder)
    holder = type("Holder", (), {"current_timestep": property(lambda _: pipe.current_timestep)})()
    holder.transformer = stock.transformer
    if is_early:
        enable(holder, name)
    with models.our_class(kind).from_pipe(stock, devices="cpu", cfg_parallel=False) as pipe:
        calls = counted((pipe if is_early else enable(pipe, name)).transformer)
        return latents(pipe, kind), len(calls)


@pytest.mark.parametrize(
    ("name", "kind", "is_early"),
    [(name, "t2v", index % 2 == 0) for index, name in enumerate(CACHES)] + [("FirstBlock", "vace", False)],
)
def test_own_ranks_skip_what_stock_skips(ranks, folder, oracle, name, kind, is_early):
    for ours, attentions in ranks(2).run(on_own_ranks, folder(kind), name, kind, is_early):
        assert_same(ours, oracle(name, kind)[0])
        assert attentions == oracle(name, kind)[1]


def test_a_cache_comes_along_to_the_workers_and_a_failed_call_leaves_nothing_in_it(ranks, stock, oracle):
    def fail(pipe, step, *_):
        return 1 / (step - 2) and {}

    ranks(2)
    theirs = enable(stock(), "Mag")
    with wan_sp.WanSPPipeline.from_pipe(theirs, sp_degree=2, devices="cpu", weight_placement="shard") as pipe:
        with pytest.raises(ZeroDivisionError):
            latents(pipe, callback_on_step_end=fail)
        assert_same(latents(pipe), oracle("Mag")[0])


def two_steps(size):
    """The second changes only the first row of patches, which the first rank owns."""
    first = models.transformer_inputs("t2v", *size)
    changed = first["hidden_states"].clone()
    changed[..., :2, :2] += 2
    return first, first | {"hidden_states": changed}


@torch.no_grad()
def with_threshold(mesh, size, threshold):
    model = models.transformer()
    apply_first_block_cache(model, diffusers.FirstBlockCacheConfig(threshold))
    if mesh:
        wan_sp.parallelize_transformer(model, mesh)
    calls = counted(model)
    with model.cache_context("cond"):
        return [model(**inputs).sample for inputs in two_steps(size)], len(calls)


@pytest.mark.parametrize(
    ("degree", "size"), [(2, (1, 2, 6, 10)), (3, (1, 2, 2, 4))], ids=["uneven", "one idle"]
)
@torch.no_grad()
def test_a_threshold_between_the_ranks_own_values(ranks, degree, size):
    model, residuals = models.transformer(), []
    model.blocks[0].register_forward_hook(lambda _, args, output: residuals.append(output - args[0]))
    for inputs in two_steps(size):
        model(**inputs)
    before, after = (x.unflatten(1, (size[1], -1)) for x in residuals)

    def change(tokens):
        return ((after - before)[:, :, tokens].abs().mean() / before[:, :, tokens].abs().mean()).item()

    edge = -(-before.shape[2] // degree)
    whole, first, others = change(slice(None)), change(slice(edge)), change(slice(edge, None))
    assert others < 0.9 * whole < 1.1 * whole < first
    for threshold, attentions in ((0.999 * whole, 2), (1.001 * whole, 1)):
        expected = with_threshold(None, size, threshold)
        assert expected[1] == attentions
        for outputs, ours in ranks(degree).run(with_threshold, size, threshold):
            torch.testing.assert_close(outputs, expected[0], rtol=0, atol=models.TOLERANCE)
            assert ours == attentions


@torch.no_grad()
def calibrate(mesh):
    model = models.transformer()
    model.enable_cache(diffusers.MagCacheConfig(calibrate=True))
    if mesh:
        wan_sp.parallelize_transformer(model, mesh)
    with model.cache_context("cond"):
        for inputs in two_steps((1, 2, 6, 10)):
            model(**inputs)
        hook = model.blocks[-1]._diffusers_hook.get_hook("mag_cache_block_hook")
        return hook.state_manager.get_state().calibration_ratios


def test_magcache_is_calibrated_on_all_tokens(ranks):
    for ratios in ranks(2).run(calibrate):
        assert ratios == pytest.approx(calibrate(None), abs=1e-6)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lambda: diffusers.FasterCacheConfig(), "is_guidance_distilled"),
        (lambda: diffusers.SeaCacheConfig(raw_vision_callback=print), "raw_vision_callback"),
        (object, "The step cache object"),
    ],
)
def test_what_cannot_be_exact_is_refused(load, config, named):
    transformer = load().transformer
    with pytest.raises(wan_sp.WanSPError, match=named):
        transformer.enable_cache(config())
    assert not transformer.is_cache_enabled


@pytest.mark.exhaustive
def test_a_scripts_own_loop_is_told_when_its_cache_is_lost(ranks, load):
    model, size = load().transformer, (1, 2, 6, 10)
    model.enable_cache(diffusers.FirstBlockCacheConfig(10.0))
    with model.cache_context("cond"):
        model(**two_steps(size)[0]).sample.resolve()
        os.kill(ranks(2).pool.pids[0], signal.SIGKILL)
        with pytest.raises(wan_sp.WanSPError, match="step cache was lost"):
            model(**two_steps(size)[1])
        for inputs, expected in zip(two_steps(size), with_threshold(None, size, 10.0)[0], strict=True):
            assert_same(model(**inputs).sample, expected)
