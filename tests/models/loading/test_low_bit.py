"""What quantized layers do for each call, and the matmuls in their own precision."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import wan_sp
from support import models
from support.matrix import exhaustive
from support.models import assert_same, distance
from support.processes import python
from testbed import files
from wan_sp.models.layers import formats
from wan_sp.models.source import Source
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.ops import kitchen
from wan_sp.sp_backend.attention import ulysses
from wan_sp.sp_backend.memory import DeviceMemory

LAYERS = 3 * 10
"""Linear layers in the blocks."""


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def operators(mesh, path, fp8_matmul, loras):
    model = Source(type(models.transformer()), path, torch.bfloat16).load(mesh.device)
    set_up_weights(model, WeightOptions(fp8_matmul=fp8_matmul), mesh.sp, DeviceMemory(mesh.device))
    wan_sp.parallelize_transformer(model, mesh)
    for seed in range(loras):
        adapters_of(model).load_lora_adapter(
            files.distillation_lora(models.transformer(**files.REAL_HEADS), seed)[0]
        )
    inputs = {name: x.bfloat16() for name, x in models.transformer_inputs("t2v", 1, 3, 6, 10).items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ulysses, "PIECE_TOKENS", 5)
        model(**inputs)
        with Operators() as seen:
            model(**inputs)
    return seen.counts


def test_a_weight_is_dequantized_once_though_its_input_comes_in_pieces(ranks, single_file):
    counts = ranks(2).run(operators, single_file("scaled fp8")[0], False, 1)[0]
    assert counts["dequantize_fp8"] == LAYERS + 4  # Those outside the blocks.


def test_fp8_inputs_are_quantized_once_and_loras_cost_what_one_does(ranks, single_file):
    one, three = (ranks(2).run(operators, single_file("comfy fp8")[0], True, n)[0] for n in (1, 3))
    # One for q, k and v, four pieces of their result, three in cross-attention and two in the feed-forward.
    assert one["quantize_fp8"] == 3 * (1 + 4 + 3 + 2)
    assert one == three


@pytest.mark.parametrize("degree", [1, 3])
def test_under_fp8_matmul_a_lora_keeps_its_effect(single_file, load_only, forward, degree):
    path, stock = single_file("comfy fp8")
    pipe, (lora, added) = load_only(path, degree, fp8_matmul=True), files.distillation_lora(stock)
    pipe.load_lora_weights(lora)
    exact = forward(files.changed(stock, (1, added)))
    assert models.TOLERANCE < distance(forward(pipe.transformer), exact) < distance(forward(stock), exact) / 8


@pytest.fixture
def blackwell(monkeypatch):
    """comfy-kitchen's two matmuls that no CPU has, by their definitions."""
    library = kitchen.library()

    def nvfp4(a, b, tensor_scale_a, tensor_scale_b, block_scale_a, block_scale_b, bias=None, out_dtype=None):
        sides = (a, tensor_scale_a, block_scale_a), (b, tensor_scale_b, block_scale_b)
        return F.linear(*(library.dequantize_nvfp4(*side, out_dtype) for side in sides), bias)

    def mxfp8(a, b, block_scale_a, block_scale_b, bias=None, out_dtype=None):
        sides = (a, block_scale_a), (b, block_scale_b)
        return F.linear(*(library.dequantize_mxfp8(*side, out_dtype) for side in sides), bias)

    monkeypatch.setattr(library, "scaled_mm_nvfp4", nvfp4)
    monkeypatch.setattr(library, "scaled_mm_mxfp8", mxfp8)
    formats.matmul_obstacle.cache_clear()
    yield
    formats.matmul_obstacle.cache_clear()


@pytest.mark.usefixtures("blackwell")
@pytest.mark.parametrize("form", files.LOW_BIT_FORMATS)
def test_low_bit_matmul_is_comfyuis_with_the_lora_beside_it(single_file, load_only, form):
    path, stock = single_file(form)
    pipe, (lora, added) = load_only(path, 1, low_bit_matmul=True), files.distillation_lora(stock)
    pipe.load_lora_weights(lora)
    x, name = models.randn(10, 256), "blocks.1.attn1.to_v"
    weight, _ = files.quantized(models.transformer(**files.REAL_HEADS).get_submodule(name).weight.data, form)
    rounded = x if "int8" in form else files.quantized(x, form)[0]  # The int8 kernel rounds it itself.
    expected = F.linear(rounded, weight, stock.get_submodule(name).bias)
    assert distance(expected, stock.get_submodule(name)(x)) > 10 * models.TOLERANCE
    expected += F.linear(x, added[f"{name}.weight"], added[f"{name}.bias"])
    assert_same(pipe.transformer.get_submodule(name)(x.view(2, 5, -1)).flatten(0, 1), expected)


def test_a_matmul_that_the_device_lacks_gives_way_to_the_exact_path(single_file, load_only, forward):
    path, stock = single_file("nvfp4")
    with pytest.warns(UserWarning, match="low_bit_matmul is not used, since the nvfp4 matmul") as caught:
        pipe = load_only(path, low_bit_matmul=True)
    assert len(caught) == 1
    assert_same(forward(pipe.transformer), forward(stock))


@pytest.mark.parametrize("form", files.LOW_BIT_FORMATS)
def test_a_gpu_with_no_kernel_still_dequantizes(single_file, load_only, forward, monkeypatch, form):
    path, stock = single_file(form)
    monkeypatch.setattr(kitchen, "_kernel", lambda *_: None)
    assert_same(forward(load_only(path, 1).transformer), forward(stock))


def test_without_comfy_kitchen_such_a_file_says_what_to_install(single_file, load_only, monkeypatch):
    path, _ = single_file("mxfp8")
    monkeypatch.setattr(kitchen, "is_installed", lambda: False)
    with pytest.raises(wan_sp.WanSPError, match="pip install comfy-kitchen"):
        load_only(path)


@pytest.mark.parametrize("form", [exhaustive("scaled fp8"), "nvfp4"])
def test_compiled_blocks_hold_no_arithmetic_on_fp8(single_file, load_only, forward, form):
    """Triton cannot compile any for GPUs before the RTX 40 series."""
    path, stock = single_file(form)
    model, targets = load_only(path, 1).transformer, []

    def note(graph, inputs):
        for node in graph.graph.nodes:
            values = (each.meta.get("example_value") for each in node.all_input_nodes)
            targets.extend(str(node.target) for x in values if getattr(x, "dtype", None) == files.FP8)
        targets.append("a graph")
        return graph

    model.compile_repeated_blocks(backend=note)
    assert_same(forward(model), forward(stock))
    torch.compiler.reset()
    assert {x for x in targets if not x.startswith(("comfy_kitchen.", "wan_sp."))} == {"a graph"}


def test_nvfp4_is_right_though_comfy_kitchen_was_first_needed_on_fake_tensors(tmp_path):
    """As in the planner. Its table of fp4 values is made at import."""
    script = """
import torch
from wan_sp.ops import kitchen
with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
    kitchen.library()
data, blocks = torch.full((128, 32), 0x27, dtype=torch.uint8), torch.ones(128, 4).to(torch.float8_e4m3fn)
values = kitchen.dequantize("dequantize_nvfp4", torch.float32, data, torch.ones(()), blocks, torch.float32)
print(values[0, :2].tolist())
"""
    assert python("-c", script, cwd=tmp_path).stdout.strip() == "[1.0, 6.0]"
