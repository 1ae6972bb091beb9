"""How the workers share a step: CFG parallel, unequal speeds, and fp8 exchange."""

import pytest

from support.matrix import exhaustive
from testbed.comfyui.graphs import Ours, assert_same, decode, latent, sample, t2v, text


@pytest.mark.parametrize(
    ("options", "inputs", "tokens"),
    [
        ({}, {}, [[45] * 3] * 2),
        ({}, {"latent_image": latent(batch=2)}, [[45] * 6] * 2),
        ({"cfg_parallel": "off"}, {}, [[24] * 6, [21] * 6]),
        ({"cfg_parallel": "on"}, {"cfg": 1.0}, [[24] * 3, [21] * 3]),
        ({"cfg_parallel": "on"}, {"positive": text(1, tokens=519)}, [[24] * 6, [21] * 6]),
        ({"device_speeds": "2, 1"}, {}, [[30] * 6, [15] * 6]),
        ({"device_speeds": "2, 1", "cfg_parallel": "on"}, {}, [[45] * 3] * 2),
    ],
    ids=["auto", "two videos", "off", "guidance 1", "passes that cannot be batched", "unequal", "forced"],
)
def test_each_cfg_group_runs_one_pass_where_that_helps(server, stock, options, inputs, tokens):
    expected = stock(lambda loaders: t2v(loaders, **inputs))
    server.run(t2v(Ours(2, **options), seed=1))
    workers = server.workers
    server.ask_workers("note_tokens")
    assert_same(server.run(t2v(Ours(2, **options), **inputs)), expected)
    assert server.ask_workers("note_tokens") == tokens
    assert server.workers == workers


@pytest.mark.parametrize(("degree", "speeds"), [(3, "1,0.4,2"), (3, "measure"), exhaustive(4, "")])
def test_the_video_is_the_stock_one(server, stock, degree, speeds):
    def graph(loaders):
        return decode(loaders.vae(), sample(loaders.model("t2v")))

    assert_same(server.run(graph(Ours(degree, device_speeds=speeds))), stock(graph))


def test_fp8_exchange_is_near_but_not_exact(server, stock):
    error = (server.run(t2v(Ours(3, fp8_exchange=True))) - stock(t2v)).abs().max()
    assert 1e-4 < error < stock(t2v).abs().max() / 16
