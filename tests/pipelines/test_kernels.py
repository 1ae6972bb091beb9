"""Attention backends and regional compilation, in the workers and on own ranks."""

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from torch._dynamo.utils import counters

import wan_sp
from support import models
from support.matrix import exhaustive
from support.models import assert_same, request
from support.ranks import job


def watch_backend(worker, name):
    """How many calls it has had since the call before."""
    backends, backend = (
        attention_dispatch._AttentionBackendRegistry._backends,
        attention_dispatch.AttentionBackendName(name),
    )
    if watched := vars(worker).pop("watched", None):
        backends[backend] = watched[0]
        return len(watched) - 1
    worker.watched = watched = [backends[backend]]
    backends[backend] = lambda **kwargs: watched.append(1) or watched[0](**kwargs)
    return None


@pytest.mark.parametrize(("kind", "attentions"), [("t2v", 2 * 3), ("vace", 5 * 3), ("animate", 2 * 5)])
@torch.no_grad()
def test_every_attention_in_the_workers_takes_the_chosen_backend(ranks, load, kind, attentions):
    """A rank's self-attention is two calls, one for each of its heads."""
    pool, model, inputs = ranks(2).pool, load(kind).transformer, models.transformer_inputs(kind, 1, 2, 4, 6)
    for choose, expected in (
        (lambda: model.set_attention_backend("_native_math"), attentions),
        (model.reset_attention_backend, 0),
    ):
        choose()
        pool.submit(*job(watch_backend), "_native_math")
        assert_same(model(**inputs).sample, models.transformer(kind)(**inputs).sample)
        assert pool.submit(*job(watch_backend), "_native_math").result() == [expected] * 2


@pytest.mark.parametrize("backend", ["flash", exhaustive("sage"), exhaustive("flush")])
def test_a_backend_that_the_workers_lack_is_named_and_they_go_on(ranks, load, video, backend):
    pipe, pids = load(), ranks(2).pool.pids
    with pytest.raises(wan_sp.WanSPError, match=backend):
        pipe.transformer.set_attention_backend(backend)
    assert_same(pipe(**request()).frames, video())
    assert ranks(2).pool.pids == pids


def compilations(worker=None, reset=False):
    if reset:
        torch.compiler.reset()
        counters.clear()
    assert not any("recompile_limit" in reason for reason in counters["unimplemented"])
    return counters["frames"]["total"], counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("placement", "has_cache", "backend"),
    [
        ("replicate", False, "eager"),
        exhaustive("shard", True, "aot_eager"),
        exhaustive("replicate", False, "inductor"),
    ],
)
def test_ten_blocks_are_compiled_once_for_all_steps(ranks, load, stock, placement, has_cache, backend):
    def count(*_):
        counts.append(pool.submit(*job(compilations)).result())
        return {}

    pool, counts = ranks(2).pool, []
    pool.submit(*job(compilations), True).result()
    ours = load(transformer=models.transformer(num_layers=10), weight_placement=placement)
    theirs = stock(transformer=models.transformer(num_layers=10))
    for pipe in (ours, theirs) * has_cache:
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(0.15))
    ours.transformer.compile_repeated_blocks(fullgraph=True, backend=backend)
    call = {"num_inference_steps": 4, "output_type": "latent"}
    for _ in range(2):
        assert_same(
            ours(**request(**call, callback_on_step_end=count)).frames, theirs(**request(**call)).frames
        )
    settled = counts[3 if has_cache else 0]  # A step that is skipped takes other paths.
    assert all(0 < graphs < 20 for _, graphs in settled)
    assert counts[4:] == [settled] * 4


@torch.no_grad()
def compile_on_own_ranks(mesh, kind):
    compilations(reset=True)
    model, inputs, counts = models.transformer(kind), models.transformer_inputs(kind, 1, 2, 6, 10), []
    wan_sp.parallelize_transformer(model, mesh)
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    for timestep in (100.0, 500.0, 900.0):
        output = model(**inputs | {"timestep": torch.tensor([timestep])}).sample
        counts.append(compilations())
    return output, counts


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["vace", exhaustive("animate")])
@torch.no_grad()
def test_own_ranks_compile_as_the_docs_do_it(ranks, kind):
    for output, counts in ranks(2).run(compile_on_own_ranks, kind):
        assert_same(output, models.transformer(kind)(**models.transformer_inputs(kind, 1, 2, 6, 10)).sample)
        assert counts[0][1] > 0
        assert counts == counts[:1] * 3
