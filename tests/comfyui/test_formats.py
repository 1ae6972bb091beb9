"""Each format of weights and each way to change them gives the stock result, in each placement."""

import uuid

import pytest
import torch
from safetensors.torch import load_file

from support.comfyui.changes import FORMATS, from_file, merged
from support.matrix import matrix
from testbed.comfyui.graphs import ROUTES, Stock, assert_differ, assert_same, lora, nudged, sample
from testbed.comfyui.server import IS_ON_GPU, Node
from testbed.comfyui.variants import SCAIL_IN_INT8

PLACEMENTS = ["replicate", "shard", "offload"]
GGUF = {
    "plain": from_file("q8.gguf"),
    "a LoRA": from_file("q8.gguf", lambda model: lora(model, "distilled q8")),
}


# In int8 the activations are rounded too, so a difference in the last place can move one by a whole step.
INT8 = {
    "convrot": from_file("int8 convrot"),
    "convrot with a LoRA": from_file("int8 convrot", lora),
    "SCAIL-2": SCAIL_IN_INT8,
}


def error(results, expected):
    """The root of the mean square difference, over both runs."""
    return (torch.stack(results) - torch.stack(expected)).square().mean().sqrt()


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", FORMATS)
def test_ignoring_a_change_would_be_noticed(stock_twice, case):
    graph, without = FORMATS[case]
    assert_differ(stock_twice(graph)[0], stock_twice(without)[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", INT8)
def test_the_noise_of_int8_is_small_beside_the_result(stock_twice, case):
    expected = stock_twice(INT8[case])
    assert 0 < error(stock_twice(nudged(INT8[case])), expected) < 0.05 * expected[0].std()


@pytest.mark.exhaustive
def test_in_int8_ignoring_a_lora_would_be_noticed(stock_twice):
    graph = INT8["convrot with a LoRA"]
    noise = error(stock_twice(nudged(graph)), stock_twice(graph))
    assert error(stock_twice(INT8["convrot"]), stock_twice(graph)) > 10 * noise


@matrix(way=[f"{placement}, {route}" for placement in PLACEMENTS for route in ROUTES], case=FORMATS)
def test_it_gives_the_stock_result(assert_parity, way, case):
    placement, route = way.split(", ")
    if IS_ON_GPU and "nvfp4 activations" in case:
        pytest.skip("the CUDA kernel takes no fp32; test_gpu.py has it in 16 bits")
    assert_parity(FORMATS[case][0], route, weight_placement=placement)


@matrix(placement=PLACEMENTS, case=INT8, route=ROUTES)
def test_int8_is_within_the_noise_of_stock(server, stock_twice, placement, case, route):
    graph = INT8[case]
    expected, noisy = stock_twice(graph), stock_twice(nudged(graph))
    results = server.run_twice(ROUTES[route](graph, weight_placement=placement))
    assert error(results, expected) < 1.5 * error(noisy, expected)


@matrix(placement=PLACEMENTS, case=GGUF)
def test_our_loader_opens_gguf(assert_parity, placement, case):
    assert_parity(GGUF[case], "our loader", weight_placement=placement)


def test_in_fp32_there_is_no_low_bit_matmul_as_a_gpu_has_none_that_gives_it(server, stock):
    graph, dequantized = FORMATS["nvfp4 activations, scaled by the largest of all tokens"]
    assert_same(server.run(ROUTES["node first"](graph, compute_dtype="fp32")), stock(dequantized))


def test_a_merge_from_our_model_into_a_stock_one(server, stock):
    def graph(loaders):
        return sample(merged(Stock(), loaders))

    expected = stock(graph)
    assert_same(server.run(ROUTES["our loader"](graph)), expected)


@matrix(name=["t2v", "t2v fp8"], route=ROUTES)
def test_model_save_writes_what_stock_writes(server, stock, name, route):
    def saved(place):
        prefix = uuid.uuid4().hex
        output = place(lambda x: Node("ModelSave", model=lora(x.model(name)), filename_prefix=prefix))
        server.wait(server.queue(output.prompt()))
        (path,) = server.base.glob(f"output/{prefix}*")
        return {
            key: (x.dtype, x.shape, x.flatten().view(torch.uint8).numpy().tobytes())
            for key, x in load_file(path).items()
        }

    def afterwards(loaders):
        """Saving must not leave the LoRA in the weights."""
        return sample(loaders.model(name), seed=300 + list(ROUTES).index(route))

    unchanged = stock(afterwards)
    expected, written = saved(lambda graph: graph(Stock())), saved(ROUTES[route])
    assert written.keys() == expected.keys()
    assert [key for key in expected if written[key] != expected[key]] == []
    assert_same(server.run(ROUTES[route](afterwards)), unchanged)
