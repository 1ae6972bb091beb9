"""Weights are held and merged as under dynamic VRAM, whose own code runs here with its GPU part left out."""

from collections import defaultdict
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file as read_tensors

import testbed.comfyui.in_process  # noqa: F401

# isort: split
import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy_aimdo.host_buffer

from support.comfyui.placed import placed
from wan_sp.nodes.comfy.attributes import dynamic_vram_attributes
from wan_sp.nodes.comfy.weights.loading import WEIGHT_DTYPES
from wan_sp.nodes.common.watched import is_layer_state, layers_of
from wan_sp.nodes.common.weights.loading import load_file, loader_of, paged_layers, sample_weights, take_over
from wan_sp.nodes.common.weights.patches import patches_of
from wan_sp.nodes.host.model import parallelize
from wan_sp.nodes.host.settings import Settings
from wan_sp.nodes.worker.weights.placement import PlacedWeights
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.weights.placement_choice import Demand


class Dynamic(comfy.model_patcher.ModelPatcherDynamic):
    def __new__(cls, *args, **kwargs):
        return object.__new__(cls)  # Stock's would be a plain patcher, on a CPU.


@pytest.fixture(autouse=True)
def _dynamic_vram(monkeypatch):
    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", Dynamic)
    monkeypatch.setattr(comfy_aimdo.host_buffer, "HostBuffer", MagicMock())
    with torch.inference_mode():
        yield


def stock_loader(path, weight_dtype="default"):
    return comfy.sd.load_diffusion_model(str(path), WEIGHT_DTYPES[weight_dtype])


def with_lora(base, patcher, name="distilled"):
    tensors = read_tensors(base / f"models/loras/{name}.safetensors")
    return comfy.sd.load_lora_for_models(patcher, None, tensors, 1.0, 0)[0]


def values(x):
    return (x.dequantize() if isinstance(x, comfy.ops.QuantizedTensor) else x).float()


def resident_weights(patcher):
    """What stock keeps on the GPU after its first forward."""
    patcher.load(CPU)
    weights = defaultdict(dict)
    for name, layer in patcher.model.diffusion_model.named_modules():
        weights[name] = dict(layer.named_parameters(recurse=False))
        if hasattr(layer, "weight_lowvram_function"):
            geometry = comfy.memory_management.tensors_to_geometries([layer.weight, layer.bias])
            memory = torch.empty(comfy.memory_management.vram_aligned_size(geometry), dtype=torch.uint8)
            views = comfy.memory_management.interpret_gathered_like(geometry, memory)
            for view, source in zip(views, (layer.weight, layer.bias), strict=True):
                view.copy_(source)
            layer._prefetch = {"resident": False, "signature": 1, "needs_cast": False}
            layer._prefetch |= {"xfer_dest": memory, "cast_geometry": geometry}
            comfy.ops.resolve_cast_module_with_vbar(layer, torch.float32, CPU, torch.float32, None, False)
            weights[name] = {"weight": layer._v_weight, "bias": layer._v_bias}
    return {f"{name}.{leaf}".lstrip("."): values(x) for name in weights for leaf, x in weights[name].items()}


def in_a_worker(base, patcher, lora="distilled"):
    loaded = loader_of(patcher).load()
    weights = placed(loaded)
    weights.set_patches(
        patches_of(with_lora(base, take_over(patcher, comfy.model_patcher.ModelPatcher), lora))
    )
    weights.prepare(Group(CPU), "replicate", None, Demand(0))
    return loaded.model.diffusion_model


@pytest.mark.parametrize("loader", [stock_loader, load_file])
@pytest.mark.parametrize(
    ("name", "weight_dtype"),
    [
        *((name, "default") for name in ("t2v", "t2v fp8", "int8 convrot", "nvfp4")),
        *((name, "fp8_e4m3fn") for name in ("t2v", "plain fp8")),
    ],
)
def test_a_lora_is_rounded_as_stock_rounds_it(base, name, weight_dtype, loader):
    path = base / f"models/diffusion_models/{name}.safetensors"
    merged = dict(in_a_worker(base, loader(path, weight_dtype)).named_parameters())
    expected = resident_weights(with_lora(base, stock_loader(path, weight_dtype)))
    assert [key for key in expected if not torch.equal(values(merged[key]), expected[key])] == []


def test_our_loader_opens_gguf_into_the_empty_layers_that_it_builds(base, monkeypatch):
    folder, generator = base / "models/diffusion_models", torch.Generator().manual_seed(0)
    x, text = (torch.randn(shape, generator=generator) for shape in ((1, 16, 2, 4, 6), (1, 8, 4096)))
    stock = comfy.sd.load_diffusion_model(str(folder / "q8 dequantized.safetensors"), disable_dynamic=True)
    plain = with_lora(base, stock, "distilled q8").patch_model(CPU).diffusion_model
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    patcher = load_file(folder / "q8.gguf", "default")
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", False)  # As in a worker.
    ours = in_a_worker(base, patcher, "distilled q8")
    assert sample_weights(layers_of(patcher.model.diffusion_model)) == sample_weights(
        layers_of(loader_of(patcher).load().model.diffusion_model)
    )
    torch.testing.assert_close(*(model(x, torch.tensor([500.0]), text) for model in (ours, plain)))


def test_stock_still_unpins_a_model_that_we_have_taken_over(base, monkeypatch):
    stock, unpinnings = stock_loader(base / "models/diffusion_models/t2v.safetensors"), []
    model = stock.model
    monkeypatch.setattr(Dynamic, "unpin_all_weights", lambda self: unpinnings.append(self.model is model))
    take_over(stock, comfy.model_patcher.ModelPatcher)
    del stock
    assert unpinnings.count(True) == 1


@pytest.mark.parametrize(("name", "is_on"), [("t2v", False), ("plain fp8", True)])
def test_a_cast_to_fp8_multiplies_in_fp8_only_where_stock_does(base, monkeypatch, name, is_on):
    monkeypatch.setattr(comfy.model_management, "SUPPORT_FP8_OPS", True)
    stock = stock_loader(base / f"models/diffusion_models/{name}.safetensors", "fp8_e4m3fn_fast")
    PlacedWeights(ours := loader_of(stock).load(), DeviceMemory(CPU))
    theirs, own = (x.model.diffusion_model.blocks[0].ffn[0] for x in (stock, ours))
    assert (theirs.weight.dtype == torch.float8_e4m3fn) == is_on  # What its forward asks.
    assert isinstance(own, comfy.ops.fp8_ops.Linear) == is_on


def test_nothing_that_loading_leaves_on_a_layer_is_sent_to_the_workers(base):
    patcher = with_lora(base, stock_loader(base / "models/diffusion_models/t2v.safetensors"))
    layers = layers_of(patcher.model.diffusion_model).values()
    before = {name for layer in layers for name in vars(layer)}
    resident_weights(patcher)
    left = {name for layer in layers for name in vars(layer)} - before
    assert {"_pin_state", "_v_weight"} <= left
    assert [name for name in left if is_layer_state("", name, None)] == []
    assert is_layer_state("", "_v_scale", None)  # A plugin's, which only looks like one.


def test_an_attribute_that_a_later_comfyui_adds_is_found(tmp_path, monkeypatch):
    (tmp_path / "later_ops.py").write_text("def cast(layer):\n    layer._v_relayout = layer._values\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert dynamic_vram_attributes(["later_ops", "no_such.module"]) == ("_v_relayout",)


def test_the_paged_layers_are_the_same_while_a_patcher_is_loaded(base, monkeypatch):
    """A cast to fp8 makes the smaller matrices too small to be paged."""
    monkeypatch.setattr(Dynamic, "partially_unload", lambda *_: 0)  # It is only for a GPU.
    stock = stock_loader(base / "models/diffusion_models/t2v.safetensors", "fp8_e4m3fn")
    first = parallelize(with_lora(base, stock), Settings(sp_degree=2))
    first.patch_model(CPU)
    assert paged_layers(parallelize(stock, Settings(sp_degree=2))) == paged_layers(first)
