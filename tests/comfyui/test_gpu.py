"""ComfyUI as people start it on a GPU: in 16 bits, with its CUDA kernels, its allocator and dynamic VRAM."""

import importlib.util
from collections import defaultdict

import pytest
import torch

from support.comfyui.changes import from_file, one_forward
from testbed.comfyui.families import GRAPHS, h3
from testbed.comfyui.graphs import Ours, Parallelized, Stock, decode, latent, lora, pack, sample, two_experts
from testbed.comfyui.server import IS_ON_GPU, Node, Server

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_ON_GPU, reason="needs COMFYUI_GPU=1")]

FLAGS = ["", "--fast", "--disable-dynamic-vram", "--use-sage-attention"]
TILES = {"tile_size": 384, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}


def long_video(loaders):
    """With heads of the real width, and enough tokens for the exchange to go in pieces."""
    model = lora(loaders.model("q8 dequantized"), "distilled q8")
    return sample(model, latent_image=latent(9, 58, 106), steps=2)


def with_low_bit_activations(model):
    return pack(lora(model), "low_bit_activations")


CASES = {
    "a long video": long_video,
    "two fp8 experts with LoRAs": two_experts,
    "a cast to fp8": lambda loaders: sample(lora(loaders.model("t2v", "fp8_e4m3fn"))),
    "plain fp8, multiplied in fp8": from_file("plain fp8", lora, "fp8_e4m3fn_fast"),
    **{name: from_file(name, lora) for name in ("t2v", "t2v fp8", "int8 convrot", "nvfp4", "mxfp8")},
    # Each has too many pixels to be left to stock while the workers start.
    "the VAE": lambda loaders: decode(loaders.vae(), latent(29, 59, 107)),
    "H3's VAE": lambda loaders: decode(loaders.vae("h3"), latent(102, 19, 27, channels=24)),
    "LTX's tiles": lambda loaders: Node(
        "VAEDecodeTiled", vae=loaders.vae("ltx"), samples=latent(16, 15, 23, channels=128), **TILES
    ),
    **{name: graph(name) for name, graph in GRAPHS.items()},
}
WAYS = {
    "replicate": Parallelized(2, weight_placement="replicate", cfg_parallel="off"),
    "shard": Ours(2, weight_placement="shard", cfg_parallel="off"),
    "offload": Parallelized(2, weight_placement="offload"),
}


@pytest.fixture(scope="module", params=FLAGS)
def flags(request):
    if "sage" in request.param and not importlib.util.find_spec("sageattention"):
        pytest.skip("needs SageAttention")
    return request.param.split()


@pytest.fixture(scope="module")
def users_server(base, flags):
    with Server(base, *flags, is_exact=False) as server:
        yield server


@pytest.fixture(scope="module")
def exact_server(base, flags):
    """In fp32, but with the weights rounded as the other server rounds them."""
    with Server(base, *["--enable-dynamic-vram"] * ("--disable-dynamic-vram" not in flags)) as server:
        yield server


def settled(server, output):
    """Under dynamic VRAM, the first forward does not yet round the weights that it has patched."""
    server.run_twice(output)
    return server.run(output)


def error(result, exact):
    flat = (torch.cat([x.flatten() for x in y]) if isinstance(y, list) else y for y in (result, exact))
    result, exact = (x.float() for x in flat)
    return ((result - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("case", CASES)
def test_we_differ_from_stock_by_no_more_than_its_rounding(users_server, exact_server, case):
    """Two results that are each as near to fp32 as stock is may be twice that apart."""
    graph = CASES[case]
    expected, exact = (settled(server, graph(Stock())) for server in (users_server, exact_server))
    allowed = 2 * error(expected, exact)
    ways = WAYS | {"shard": Parallelized(2, weight_placement="shard")} if case in GRAPHS else WAYS
    errors = {way: error(users_server.run(graph(loaders)), expected) for way, loaders in ways.items()}
    print(f"{allowed=} {errors=}")
    assert all(each <= allowed for each in errors.values()), (allowed, errors)


def test_nvfp4_activations_take_their_scale_from_all_the_tokens(users_server):
    graph, without = (one_forward("nvfp4", change) for change in (with_low_bit_activations, lora))
    expected = settled(users_server, graph(Stock()))
    effect = error(settled(users_server, without(Stock())), expected)
    assert error(users_server.run(graph(WAYS["replicate"])), expected) < effect / 2


@pytest.mark.parametrize("method", ["sol-attn", "vsa"])
def test_the_sparse_kernel_picks_the_blocks_that_it_does_in_stock(users_server, method):
    if not hasattr(importlib.import_module("comfy_kitchen"), "sol_attn_chunked"):
        pytest.skip("needs comfy-kitchen 0.2.44")

    def graph(change):
        def in_bf16(model):
            return change(Node("ModelComputeDtype", model=model, dtype="bf16"))

        return h3("h3", size=(544, 416, 22), change=in_bf16, steps=4)

    sparse = graph(lambda model: Node("ProbeSparseAttention", model=model, method=method, chunk=512))
    expected = settled(users_server, sparse(Stock()))
    effect = error(settled(users_server, graph(lambda model: model)(Stock())), expected)
    assert error(users_server.run(sparse(WAYS["replicate"])), expected) < effect / 2


def test_a_patch_may_launch_a_triton_kernel_of_its_own(users_server):
    pytest.importorskip("triton")
    graph = one_forward("t2v", lambda model: pack(model, "reaches_triton"))
    expected = settled(users_server, graph(Stock()))
    effect = error(settled(users_server, one_forward("t2v")(Stock())), expected)
    assert error(users_server.run(graph(WAYS["replicate"])), expected) < effect / 10


@pytest.mark.parametrize("how", ["lock_from_the_third_step", "writes_to_its_state_and_then_locks"])
def test_a_run_goes_on_under_dynamic_vram_and_the_next_is_split_again(users_server, how):
    def graph(loaders):
        return sample(pack(lora(loaders.model("t2v fp8")), how))

    plain = one_forward("t2v fp8", lora)
    expected, start = [settled(users_server, x(Stock())) for x in (graph, plain)], len(users_server.log)
    effect = error(settled(users_server, sample(lora(Stock().model("t2v fp8")))), expected[0])
    for each, result in zip((graph, plain), expected, strict=True):
        assert error(users_server.run(each(Parallelized(2))), result) < effect / 10
        assert users_server.log[start:].count("On one GPU, as in stock") == 1


def test_models_that_come_and_go_leave_stock_and_us_the_same_results(users_server):
    """Under dynamic VRAM, host memory that was freed while pinned gave later copies its old bytes."""
    results = defaultdict(list)
    for _ in range(4):
        for name in ("t2v", "other t2v"):
            for loaders in (Stock(), WAYS["replicate"], Stock(), WAYS["shard"]):
                results[name].append(users_server.run(sample(loaders.model(name))))
    assert max(error(each, same[0]) for same in results.values() for each in same) < 0.005
