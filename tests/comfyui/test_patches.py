"""Custom nodes' patches, of every mechanism, before and after WanSPParallelize."""

import pytest

from support.comfyui.changes import PATCHES
from support.matrix import matrix
from testbed.comfyui.graphs import Parallelized, Stock, assert_differ, assert_same, lora, pack, sample, t2v

STATEFUL = ["draws_from_a_generator", "counter", "growing_list", "shared_closure_cell", "module_globals"]
STATEFUL += ["class_attribute", "small_tensor_written_in_place", "large_tensor_written_in_place"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", PATCHES)
def test_ignoring_a_patch_would_be_noticed(stock_twice, case):
    for patched, plain in zip(stock_twice(PATCHES[case]), stock_twice(t2v), strict=True):
        assert_differ(patched, plain)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", STATEFUL)
def test_losing_the_state_between_runs_would_be_noticed(stock, stock_twice, case):
    afresh = stock(lambda loaders: t2v(loaders, lambda model: pack(model, case), seed=8))
    assert_differ(afresh, stock_twice(PATCHES[case])[1])


@matrix(case=PATCHES, route=["node first", "node last"])
def test_a_patch_gives_the_stock_result(assert_parity, case, route):
    assert_parity(PATCHES[case], route)


@matrix(placement=["shard", "offload"], case=["cross_attention", "layer_with_its_own_weights", "step_cache"])
def test_a_patch_works_on_our_loader_with_streamed_weights(assert_parity, placement, case):
    assert_parity(PATCHES[case], "our loader", weight_placement=placement)


@pytest.mark.parametrize(
    "case", ["monkeypatched_class", "monkeypatched_function", "injected_hooks", "self_attention"]
)
def test_a_patch_is_gone_from_the_next_run(server, stock, case):
    def plain(loaders):
        """With a seed of its own, so that ComfyUI has no result to reuse."""
        return t2v(loaders, seed=100 + list(PATCHES).index(case))

    expected, unpatched = stock(plain), stock(t2v)
    assert_differ(server.run_twice(PATCHES[case](Parallelized(3)))[0], unpatched)
    assert_same(server.run(plain(Parallelized(3))), expected)


@pytest.mark.parametrize("first", ["stock", "ours"])
def test_one_loader_feeds_a_stock_sampler_and_ours(assert_parity, first):
    """Stock merges its LoRA into the weights that both share, and leaves its object patches on the layers."""

    def graph(loaders):
        loader = Stock().model("t2v")
        models = [pack(lora(loader), "feed_forward"), lora(loaders.parallelize(loader), "style")]
        one, other = models if first == "stock" else reversed(models)
        return sample(other, latent_image=sample(one), denoise=0.6)

    assert_parity(graph, "node first")
