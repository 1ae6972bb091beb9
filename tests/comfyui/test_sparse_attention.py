"""Sparse attention, and kernels that a patch calls itself, give the stock result with no gather."""

import pytest

from support.matrix import exhaustive
from testbed.comfyui.families import h3
from testbed.comfyui.graphs import Parallelized, assert_differ, assert_same, latent, pack, sample, t2v, text
from testbed.comfyui.server import Node

GATHERS = "gathers all the tokens"


def sparse(method="sol-attn", beneath=lambda model: model):
    """The first of four steps is dense, and the last two use the statistics of the one before."""
    return lambda model: Node("ProbeSparseAttention", model=beneath(model), method=method, chunk=128)


def patched(how):
    return lambda model: pack(model, how)


def wan(change):
    """With heads of 128, which is the only size that the eager operator takes."""
    inputs = {"positive": text(1, 8), "negative": text(2, 8), "latent_image": latent(3, 22, 26), "steps": 4}
    return lambda loaders: sample(change(loaders.model("q8 dequantized")), **inputs)


def in_h3(change):
    return h3("h3", size=(288, 224, 22), change=change, steps=4)


def unchanged(model):
    return model


RAW_OVERRIDE = patched("override_with_a_raw_kernel")
CASES = {
    "Wan": (wan, sparse("sla"), unchanged),
    "Wan over another override": (wan, sparse(beneath=RAW_OVERRIDE), RAW_OVERRIDE),
    **{f"H3, {method}": (in_h3, sparse(method), unchanged) for method in ("sol-attn", "sla", "vsa")},
    "Wan, a direct kernel": (wan, patched("direct_kernel"), unchanged),
    "H3, a direct kernel": (in_h3, patched("direct_kernel_in_h3"), unchanged),
}
"""For each: a graph, its change, and what would be left if that were ignored."""
IN_CI = {("Wan over another override", 3), ("H3, vsa", 3), ("Wan, a direct kernel", 3)}


def video(result):
    return result[0] if isinstance(result, list) else result


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_ignoring_the_patch_would_be_noticed(stock, case):
    graph, change, without = CASES[case]
    assert_differ(video(stock(graph(change))), video(stock(graph(without))))


@pytest.mark.parametrize(
    ("case", "degree"),
    [(case, n) if (case, n) in IN_CI else exhaustive(case, n) for n in (2, 3) for case in CASES],
)
def test_it_gives_the_stock_result_and_no_block_gathers(server, stock, case, degree):
    graph, change, _ = CASES[case]
    expected, start = stock(graph(change)), len(server.log)
    assert_same(server.run(graph(change)(Parallelized(degree))), expected)
    assert f"wan-sp: {degree} x " in server.log[start:]
    assert GATHERS not in server.log[start:]


def test_a_direct_kernel_that_keeps_state_gets_all_the_tokens_as_often_as_in_stock(server, stock):
    def graph(loaders):
        return t2v(loaders, patched("direct_kernel_that_keeps_state"), steps=2)

    expected, start = stock(graph), len(server.log)
    assert_same(server.run(graph(Parallelized(3))), expected)
    assert GATHERS in server.log[start:]


@pytest.mark.exhaustive
def test_compiled_blocks_take_the_sparse_override(server, stock):
    compiled = wan(lambda model: Node("ProbeMeddle", model=sparse("sla")(model), how="trace"))
    expected, start = stock(wan(sparse("sla"))), len(server.log)
    assert_same(server.run(compiled(Parallelized(3))), expected)
    assert "uncompiled" not in server.log[start:]


def with_fewer_heads_than_ranks(mesh, method, speeds):
    """Also with chunks of which a rank has no token."""
    import torch

    from testbed.comfyui import family_models, sparse_nodes
    from testbed.comfyui.split import SplitOptions, Splitter, distance, randomized, wan

    model = randomized(
        family_models.build(*family_models.h3(2, 128, 192), operations=wan.comfy.ops.manual_cast)
    )
    model.rope.inv_freq.copy_(torch.logspace(0, -2, 16))
    generator, splitter = torch.Generator().manual_seed(1), Splitter.standalone(model)
    ours, stocks = (sparse_nodes.Sparsity(method, chunk=64) for _ in range(2))
    for _ in range(2):
        sizes = (24, 2, 26, 30), (32, 2, 5), (7, 128)
        *x, text = (torch.randn(1, *size, generator=generator) for size in sizes)
        args = x, torch.tensor([500.0]), text
        with torch.inference_mode():
            expected = model(*args, transformer_options=stocks.options_for(model, x[0]))
            keywords = {"transformer_options": ours.options_for(model, x[0])}
            outputs, report = splitter.run(mesh.at_speeds(speeds).sp, SplitOptions(), model, args, keywords)
        assert max(map(distance, outputs, expected)) < 1e-5
        assert report.gathers == {}
    torch.testing.assert_close(list(ours.statistics.values()), list(stocks.statistics.values()))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("method", "speeds"), [("sol-attn", (1.0, 1.0, 1.0)), ("vsa", (0.5, 3.0, 1.0))])
def test_every_rank_keeps_stocks_statistics_even_one_without_a_head(workers, method, speeds):
    workers(3).run(with_fewer_heads_than_ranks, method, speeds)
