"""With the degree left open, a model runs on the ranks that pay at the link that they have measured."""

from contextlib import contextmanager

import pytest

from support.comfyui.status import texts_of
from support.matrix import exhaustive
from testbed.comfyui.families import h3, ltx
from testbed.comfyui.graphs import Parallelized, assert_same, decode, latent, lora, pack, t2v

FAST, SLOW, HOPELESS = 1e12, 1e6, 1e2
"""Bytes a second, beside ranks that do 1e8 FLOPs."""
GRAPHS = {
    "Wan": lambda loaders, seed, **how: t2v(loaders, lora, seed=seed, **{"cfg": 1.0} | how),
    "LTX": lambda loaders, seed: ltx("ltx23", cfg=1.0, seed=seed)(loaders),
    "H3": lambda loaders, seed: h3("h3", seed=seed)(loaders),
}
RESTING = "runs on 1 of the 3 GPUs"


def on_three(degree=0, **settings):
    return Parallelized(degree, devices="cpu,cpu,cpu", **settings)


@contextmanager
def at_link(server, link, loaders):
    server.run(t2v(loaders, steps=1, seed=int(link)))
    measured = server.ask_workers("swap_rates", [link, 1e9, 1e8, 1e8])[0]
    try:
        yield
    finally:
        server.ask_workers("swap_rates", measured)


def forwards_and_log(server, stock, graph, loaders):
    """Return how many forwards each rank has run, and what was said, if the result is stock's."""
    expected, start = stock(graph), len(server.log)
    server.ask_workers("count_forwards")
    assert_same(server.run(graph(loaders)), expected)
    return server.ask_workers("count_forwards"), server.log[start:]


@pytest.mark.parametrize("family", [exhaustive("Wan"), "LTX", exhaustive("H3")])
def test_ranks_rest_where_they_would_lose_and_work_again_where_they_pay(server, stock, family):
    for seed, link in enumerate((HOPELESS, SLOW, FAST)):
        with at_link(server, link, on_three()):
            graph = lambda loaders, seed=seed: GRAPHS[family](loaders, seed)  # noqa: E731
            (first, *others), log = forwards_and_log(server, stock, graph, on_three())
        assert first
        assert all(others) == any(others) == (RESTING not in log)
        assert link == SLOW or any(others) == (link == FAST)


def test_the_vae_is_still_split_and_a_patch_keeps_its_tensors(server, stock):
    def graph(loaders):
        return decode(loaders.vae(), t2v(loaders, lambda model: pack(model, "step_cache"), cfg=1.0, steps=4))

    with at_link(server, HOPELESS, on_three()):
        assert forwards_and_log(server, stock, graph, on_three())[0] == [4, 0, 0]
        loaders = on_three()
        texts = texts_of(server, decode(loaders.vae(), t2v(loaders, cfg=1.0, seed=9)))
    assert texts["WanSPParallelizeVAE"][-1] == "3 x CPU"
    in_use, figures, why = texts["WanSPParallelize"][-1].splitlines()
    assert in_use.startswith("1 x CPU, replicate")
    assert figures.startswith("Rank 0")
    assert RESTING in why


@pytest.mark.exhaustive
def test_half_of_four_ranks_work_where_only_their_link_is_fast(server, stock):
    loaders = Parallelized(0, devices="cpu,cpu,cpu,cpu")
    with at_link(server, HOPELESS, loaders):
        counts, log = forwards_and_log(
            server, stock, lambda x: GRAPHS["Wan"](x, 6, latent_image=latent(8, 48, 64)), loaders
        )
    assert counts == [3, 3, 0, 0]
    assert "runs on 2 of the 4 GPUs" in log


@pytest.mark.parametrize(
    ("loaders", "cfg"),
    [(on_three(3), 1.0), exhaustive(Parallelized(0, devices="cpu,cpu"), 3.0)],
    ids=["a degree that is set", "CFG parallel"],
)
def test_all_ranks_work_for(server, stock, loaders, cfg):
    with at_link(server, HOPELESS, loaders):
        counts, log = forwards_and_log(server, stock, lambda x: GRAPHS["Wan"](x, 5, cfg=cfg), loaders)
    assert all(counts)
    assert "This model runs on" not in log
