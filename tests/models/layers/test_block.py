"""The lean block against the stock one, with whatever a script may have done to it."""

import copy
import pickle

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import wan_sp
from support import models
from support.models import assert_same, distance
from testbed import files
from wan_sp.models.transformer.block import is_lean
from wan_sp.models.transformer.lora import adapters_of
from wan_sp.models.transformer.parallelize import restore_transformer
from wan_sp.ops import fused, kitchen
from wan_sp.sp_backend.mesh import Mesh

CPU = torch.device("cpu")


def lean(model):
    wan_sp.parallelize_transformer(model, Mesh.solo(CPU))
    return model


def run(model, kind="t2v", batch=2, dtype=torch.float32):
    inputs = models.transformer_inputs(kind, batch, 3, 6, 10)
    return model(**{name: x if name == "timestep" else x.to(dtype) for name, x in inputs.items()}).sample


def as_loaded(model, dtype):
    for name, x in model.named_parameters():
        if {*name.split(".")}.isdisjoint(model._keep_in_fp32_modules):
            x.data = x.data.to(dtype)
    return model


@pytest.mark.parametrize(
    ("kind", "batch", "dtype", "has_kitchen"),
    [
        ("t2v", 1, torch.bfloat16, True),
        ("t2v", 1, torch.float16, False),
        ("i2v", 2, torch.bfloat16, False),
        ("5b", 2, torch.float16, True),
        ("vace", 1, torch.bfloat16, False),
    ],
    ids=str,
)
def test_in_16_bits_results_and_gradients_are_as_near_to_fp32_as_stock(
    monkeypatch, kind, batch, dtype, has_kitchen
):
    def outcome(model, dtype):
        with torch.no_grad():
            result = run(model, kind, batch, dtype)
        run(model, kind, batch, dtype).float().square().sum().backward()
        return result, torch.cat([x.grad.flatten().float() for x in model.blocks.parameters()])

    if not has_kitchen:
        monkeypatch.setattr(kitchen, "kernel", lambda *_: None)
    exact = outcome(models.transformer(kind), torch.float32)
    stock = outcome(as_loaded(models.transformer(kind), dtype), dtype)
    ours = outcome(lean(as_loaded(models.transformer(kind), dtype)), dtype)
    for mine, theirs, right in zip(ours, stock, exact, strict=True):
        assert distance(mine, right) <= 2 * distance(theirs, right)


@torch.no_grad()
def test_a_hook_on_any_layer_of_a_block_acts_as_in_stock_with_a_lora():
    lora, added = files.distillation_lora(models.transformer("i2v"))
    stock, ours = files.changed(models.transformer("i2v"), (1, added)), lean(models.transformer("i2v"))
    adapters_of(ours).load_lora_adapter(lora)
    layers = [name for name, x in stock.blocks[0].named_modules() if not isinstance(x, nn.ModuleList)]
    for name in layers:
        seen, results = [], []
        for model in (stock, ours):

            def hook(layer, args, output, seen=seen):
                seen.append((args[0].shape, args[0].dtype))
                return output * 1.5 + 0.1

            with model.blocks[0].get_submodule(name).register_forward_hook(hook):
                results.append(run(model, "i2v"))
        assert seen[:1] == seen[1:] != [], name
        assert_same(*results)


@torch.no_grad()
@pytest.mark.parametrize(
    "kind", [WanTransformerBlock, WanAttnProcessor, FeedForward, GELU, FP32LayerNorm, nn.RMSNorm, nn.Linear]
)
def test_a_patch_of_a_stock_class_is_followed(monkeypatch, kind):
    method = "__call__" if kind is WanAttnProcessor else "forward"
    stock, ours, real = models.transformer(), lean(models.transformer()), getattr(kind, method)
    before = run(stock)
    monkeypatch.setattr(kind, method, lambda *args: real(*args) * 2)
    assert distance(run(stock), before) > 0.01
    assert_same(run(ours), run(stock))


@torch.no_grad()
def test_it_goes_inside_a_step_cache_and_comes_out_again():
    stock, ours = models.transformer(), models.transformer()
    for model in (stock, ours):
        model.enable_cache(diffusers.FirstBlockCacheConfig(0.5))
    assert all(map(is_lean, lean(ours).blocks))
    for _ in range(2):
        with stock.cache_context("cond"), ours.cache_context("cond"):
            assert_same(run(ours), run(stock))
    restore_transformer(ours)
    ours.disable_cache()
    assert torch.equal(run(ours), run(models.transformer()))


@torch.no_grad()
def test_a_hook_for_all_modules_sees_the_calls_that_it_sees_in_stock():
    seen = []
    for model in (models.transformer(), lean(models.transformer())):
        names, calls = {layer: name for name, layer in model.named_modules()}, []
        with nn.modules.module.register_module_forward_hook(lambda x, *_, calls=calls: calls.append(x)):
            run(model)
        seen.append(sorted(names[layer] for layer in calls))
    assert seen[0] == seen[1]


@torch.no_grad()
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(duplicate):
    ours = lean(models.transformer("vace"))
    copied = duplicate(ours)
    for x in ours.parameters():
        x.zero_()
    assert all(map(is_lean, copied.blocks))
    assert_same(run(copied, "vace"), run(models.transformer("vace"), "vace"))


def test_torch_func_gives_the_stock_derivatives():
    video, *rest = models.transformer_inputs("t2v", 1, 2, 4, 6).values()

    def derivatives(model):
        def forward(x):
            return model(x, *rest).sample

        with sdpa_kernel(SDPBackend.MATH):  # The others have no forward mode.
            tangent = torch.func.jvp(forward, (video,), (video.flip(2),))[1]
        return tangent, torch.func.grad(lambda x: forward(x).square().sum())(video)

    torch.testing.assert_close(
        derivatives(lean(models.transformer())), derivatives(models.transformer()), rtol=0, atol=1e-4
    )


@torch.no_grad()
def test_a_lora_comes_off_a_model_that_has_lost_a_block():
    stock, ours = models.transformer(), lean(models.transformer())
    adapters_of(ours).load_lora_adapter(files.distillation_lora(stock)[0])
    del stock.blocks[0], ours.blocks[0]
    ours.unload_lora()
    assert_same(run(ours), run(stock))


@torch.no_grad()
def test_the_picture_is_kept_away_from_sage_attention(monkeypatch):
    registry, names, seen = (
        attention_dispatch._AttentionBackendRegistry,
        attention_dispatch.AttentionBackendName,
        set(),
    )
    native = registry._backends[names.NATIVE]
    monkeypatch.setitem(
        registry._backends, names.SAGE, lambda **x: seen.add(x["key"].shape[1]) or native(**x)
    )
    monkeypatch.setattr(registry, "_active_backend", names.SAGE)
    run(lean(models.transformer("i2v")), "i2v")
    assert seen == {45, 512}


def test_the_rotation_follows_a_change_to_its_tables():
    x, angles = models.randn(1, 5, 2, 8), models.randn(1, 5, 1, 4, seed=1).repeat_interleave(2, -1)
    cos, sin = angles.cos(), angles.sin()
    turned = fused.rotate(x, cos, sin)
    assert distance(turned, x) > 0.1
    assert_same(fused.rotate(turned, cos, sin.neg_()), x)


@pytest.mark.parametrize("name", [*kitchen.KERNELS, *kitchen.DEQUANTIZERS])
@pytest.mark.parametrize("fault", [None, "is off by", "no kernel image"])
def test_a_kernel_is_tried_before_it_is_trusted(monkeypatch, name, fault):
    library = kitchen.library()
    sound = library.registry.get_implementation(name, "eager")

    def on_the_gpu(*args):
        if fault == "no kernel image":
            raise RuntimeError("CUDA error: no kernel image is available\nfor this device")
        return sound(*args).float().flip(-1) if fault else sound(*args)

    assert "has no kernel for this GPU" in kitchen.obstacle_to(name, CPU, torch.bfloat16)
    monkeypatch.setattr(library.registry, "get_capable_backend", lambda *_: "cuda")
    monkeypatch.setattr(library, name, on_the_gpu, raising=False)
    obstacle = kitchen.obstacle_to(name, CPU, torch.bfloat16)
    assert fault in obstacle if fault else obstacle is None
