"""TorchCompileModel. Inductor is slow, so most of these ask in its way for a backend that only traces."""

import psutil
import pytest

from support.matrix import matrix
from testbed.comfyui.graphs import (
    SLG,
    Ours,
    Stock,
    assert_same,
    conditioned,
    controlled,
    lora,
    patched,
    picture,
    sample,
    t2v,
    windowed,
)
from testbed.comfyui.server import Node, Server

OURS = Ours(2)


def traced(loaders, model):
    """The oracle is not compiled."""
    return Node("ProbeMeddle", model=model, how="trace") if isinstance(loaders, Ours) else model


def plain(loaders, seed=7, change=lambda model: model):
    return sample(traced(loaders, change(loaders.model("t2v"))), seed=seed)


def graphs(server):
    return [each["graphs"] for each in server.ask_workers("count_graphs")]


@pytest.fixture(scope="module")
def builder(base, tmp_path_factory):
    """On CPUs, torch cannot compile in a temporary folder with a space in its name, as `server` has."""
    with Server(base, scratch=tmp_path_factory.mktemp("inductor")) as server:
        yield server


@pytest.mark.exhaustive
@pytest.mark.parametrize("degree", [2, 3])
def test_inductor_compiles_in_the_workers_and_gives_the_stock_result(builder, degree):
    expected = builder.run(t2v(Stock()))
    assert_same(builder.run(patched("TorchCompileModel", backend="inductor")(Ours(degree))), expected)
    assert all(each["by inductor"] for each in builder.ask_workers("count_graphs"))


def test_a_clone_without_the_node_is_not_compiled(server, stock):
    expected = stock(lambda loaders: sample(loaders.model("deep")))
    model = OURS.model("deep")
    server.run(sample(model, seed=1))
    server.ask_workers("mark_compiled")
    assert server.run(sample(traced(OURS, model))).isnan().all()
    assert_same(server.run(sample(model)), expected)


@matrix(how=["trace blocks", "swap in traced blocks"], route=["node first", "node last"])
def test_a_node_that_compiles_each_block_as_kjnodes_do_is_served_alike(server, assert_parity, how, route):
    server.run(t2v(Ours(3), seed=1))
    server.ask_workers("forget_graphs")
    assert_parity(lambda x: patched("ProbeMeddle", how=how)(x) if isinstance(x, Ours) else t2v(x), route)
    assert all(graphs(server))


@pytest.mark.exhaustive
def test_fresh_workers_compile_too(server, stock):
    expected = stock(plain)
    server.run(plain(OURS, 1))
    psutil.Process(min(server.workers)).kill()
    assert_same(server.run(plain(OURS)), expected)
    assert all(graphs(server))


def test_loras_come_and_go_and_later_prompts_compile_and_add_nothing_to_the_replay_log(server, stock):
    changes = (lambda model: model, lora, lambda model: lora(model, "style"))
    expected = [stock(lambda x, change=change: plain(x, 7, change)) for change in changes]
    server.run(t2v(OURS, seed=1))
    server.ask_workers("forget_graphs")
    for change in changes:
        server.run(plain(OURS, 1, change))
    replay_log = server.ask_workers("replay_log")
    assert all(graphs(server))
    for change, result in zip(changes, expected, strict=True):
        assert_same(server.run(plain(OURS, 7, change)), result)
    server.run(plain(OURS, 7, lambda model: lora(model, strength=0.3)))
    assert graphs(server) == [0, 0]
    now = server.ask_workers("replay_log")  # An earlier test's model may have been closed meanwhile.
    assert now
    # A prompt that has just ended may still hold the workers, by an object whose log is its creation.
    assert all(length == replay_log.get(key, 1) for key, length in now.items())


def test_all_blocks_share_their_code_even_with_a_lora(server):
    """Were it compiled for each, a real model's forty would pass torch's limit, and run uncompiled."""
    counts = []
    for name, its_lora in (("t2v", "distilled"), ("deep", "distilled deep")):
        server.run(sample(model := lora(OURS.model(name), its_lora), seed=1))
        server.ask_workers("forget_graphs")
        server.run(sample(traced(OURS, model)))
        counts.append(graphs(server))
    assert counts[0] == counts[1] != [0, 0]


@pytest.mark.exhaustive
def test_it_serves_streamed_fp8_vace_with_a_lora_skipped_blocks_and_windows(server, stock):
    def graph(loaders):
        model = lora(loaders.model("vace fp8", dequantized=True), "distilled vace")
        model = windowed(Node("SkipLayerGuidanceDiTSimple", model=model, **SLG))
        controls = ({"control_video": picture(seed, 17), "strength": 1 / seed} for seed in (1, 2))
        return sample(traced(loaders, model), **controlled(loaders, *controls, length=17))

    assert_same(server.run(graph(Ours(3, weight_placement="shard"))), stock(graph))


@pytest.mark.exhaustive
def test_it_serves_gguf_and_then_image_to_video_on_one_device(server, stock):
    def graph(loaders):
        first = sample(traced(loaders, loaders.model("q8.gguf", dequantized=True)))
        inputs = conditioned("WanImageToVideo", loaders.vae(), start_image=picture()) | {
            "latent_image": first
        }
        return sample(traced(loaders, loaders.model("i2v")), **inputs, denoise=0.5)

    assert_same(server.run(graph(Ours(1))), stock(graph))
