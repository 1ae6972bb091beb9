"""While one of our patchers is loaded, whatever reads a weight in ComfyUI's process gets stock's values."""

import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file as read_tensors

import testbed.comfyui.in_process  # noqa: F401

# isort: split
import comfy.hooks
import comfy.ops
import comfy.sd
from comfy.quant_ops import QuantizedTensor

from wan_sp.nodes.common import watched
from wan_sp.nodes.common.weights.loading import load_file, sample_weights
from wan_sp.nodes.host import merge_on_read, plugins
from wan_sp.nodes.host.model import parallelize
from wan_sp.nodes.host.settings import Settings
from wan_sp.nodes.mirror.pickling import Copier, Reader, is_plain_tensor
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError

LAYER = "blocks.1.ffn.2"
KEY = f"diffusion_model.{LAYER}.weight"
INPUT = torch.linspace(-1, 1, 2 * 384).view(2, 384)


@pytest.fixture(autouse=True)
def _as_in_a_node():
    with torch.inference_mode():
        yield


@pytest.fixture
def load(base):
    def from_file(name, **options):
        return comfy.sd.load_diffusion_model(
            str(base / f"models/diffusion_models/{name}.safetensors"), options
        )

    return from_file


@pytest.fixture
def lora(base):
    def add(patcher, name="distilled"):
        tensors = read_tensors(base / f"models/loras/{name}.safetensors")
        return comfy.sd.load_lora_for_models(patcher, None, tensors, 1.0, 0)[0]

    return add


@pytest.fixture
def merges(monkeypatch):
    """A weak reference to each weight that has been merged."""
    made, merge = [], merge_on_read.loaded_weight

    def recorded(*args):
        weight = torch.nn.Parameter(merge(*args), requires_grad=False)
        made.append(weakref.ref(weight))
        return weight

    monkeypatch.setattr(merge_on_read, "loaded_weight", recorded)
    return made


def ours(patcher):
    """No worker starts until the model's forward is called."""
    return parallelize(patcher, Settings(sp_degree=2))


def loaded(patcher):
    patcher.patch_model(CPU)
    return patcher.model.diffusion_model


def values(x):
    return (x.dequantize() if isinstance(x, QuantizedTensor) else x).float()


def by_a_fused_kernel(model):
    """It asks for a weight's class, and takes a quantized one apart."""
    weight = model.get_submodule(LAYER).weight
    if not isinstance(weight, QuantizedTensor):
        return torch.from_dlpack(weight).clone()
    return weight._qdata.float() * weight._params.scale


def by_a_patch_in_a_worker(model):
    """A patch that has captured a weight takes it along."""
    tensors = []

    def reference(x):
        return tensors.append(x) or len(tensors) if is_plain_tensor(x) else None

    body = Copier(plugins.policy(), reference).pack(model.get_submodule(LAYER).weight)
    return Reader(body, lambda number: tensors[number - 1]).load()


READS = {
    "calling the layer": lambda model: model.get_submodule(LAYER)(INPUT),
    "the layer's forward": lambda model: model.get_submodule(LAYER).forward(INPUT),
    "a function of the layer": lambda model: comfy.ops.cast_bias_weight(model.get_submodule(LAYER), INPUT)[0],
    "an operator": lambda model: torch.nn.functional.linear(INPUT, model.get_submodule(LAYER).weight),
    "a fused kernel": by_a_fused_kernel,
    "a patch in a worker": by_a_patch_in_a_worker,
    "its data": lambda model: model.get_submodule(LAYER).weight.data + 0,
    "a list of a norm's": lambda model: torch.tensor(model.blocks[0].self_attn.norm_q.weight.tolist()),
    "the parameters": lambda model: dict(model.named_parameters())[f"{LAYER}.weight"].clone(),
    "the state dict": lambda model: model.state_dict()[f"{LAYER}.weight"].clone(),
    "a copy of a layer": lambda model: copy.deepcopy(model.blocks[0].norm3)(INPUT[:, :96]),
    "a layer that was moved": lambda model: model.blocks[1].ffn.to(CPU)[2](INPUT),
}


@pytest.mark.parametrize("name", ["t2v", "t2v fp8", "int8 convrot"])
def test_each_way_to_read_a_weight_gives_the_stock_values(load, lora, name):
    plain, stock = loaded(load(name)), loaded(lora(load(name)))
    model = loaded(patcher := ours(lora(load(name))))
    for how, read in READS.items():
        expected = values(read(stock))
        assert not torch.equal(values(read(plain)), expected), how
        assert torch.equal(values(read(model)), expected), how
    theirs, state = stock.state_dict(), model.state_dict()
    assert state.keys() == theirs.keys()
    assert [key for key in theirs if not torch.equal(state[key].float(), theirs[key].float())] == []
    del patcher


@pytest.mark.parametrize("file", ["h3 int8", "h3", "ltx23 int8"])
def test_the_prompt_is_prepared_with_the_lora_and_few_weights_at_once(load, lora, merges, file):
    def prepared(patcher):
        return loaded(patcher).preprocess_text_embeds(text, **{} if "h3" in file else {"unprocessed": True})

    text, name = torch.randn(1, 7, 32 if "h3" in file else 192), file.split()[0]
    expected, patcher = prepared(lora(load(file), name)), ours(lora(load(file), name))
    assert not torch.equal(prepared(load(file)), expected)
    assert torch.equal(prepared(patcher), expected)
    assert sum(x() is not None for x in merges) <= merge_on_read.MAX_KEPT_WEIGHTS < len(merges)
    patcher.unpatch_model()
    assert not any(x() is not None for x in merges)


@pytest.mark.parametrize(
    ("name", "plain", "adapter", "dtype"),
    [
        ("t2v.safetensors", "t2v", "distilled", torch.float8_e4m3fn),
        ("q8.gguf", "q8 dequantized", "distilled q8", None),
    ],
)
def test_our_loaders_lazy_weights_are_called_and_saved_as_stock_has_them(
    base, load, lora, name, plain, adapter, dtype
):
    file, x = base / "models/diffusion_models" / name, torch.randn(2, 4096)
    patcher = ours(lora(load_file(file, "fp8_e4m3fn" if dtype else "default"), adapter))
    model, stock = loaded(patcher), loaded(lora(load(plain, dtype=dtype), adapter))
    assert torch.equal(model.text_embedding[0](x), stock.text_embedding[0](x))
    saved = patcher.model_state_dict_for_saving(model, "diffusion_model.")
    assert torch.equal(saved["blocks.0.ffn.0.weight"].float(), stock.blocks[0].ffn[0].weight.float())


def test_a_lora_that_adds_input_channels_shows_in_the_shape(load):
    """Wan's conditioning asks the patch embedding how many channels to make."""
    patcher, wider = ours(load("t2v")), torch.ones(96, 32, 1, 2, 2)
    patcher.add_patches({"diffusion_model.patch_embedding.weight": ("diff", (wider, {"pad_weight": True}))})
    weight = loaded(patcher).patch_embedding.weight
    assert weight.shape == (weight + 0).shape == wider.shape


def test_a_read_follows_the_hooks_that_apply(base, load, lora):
    hooks = comfy.hooks.create_hook_lora(read_tensors(base / "models/loras/style.safetensors"), 0.7, 0.0)
    target, reads = comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model), []
    for patcher in (lora(load("t2v")), ours(lora(load("t2v")))):
        patcher.register_all_hook_patches(hooks, target, {}, comfy.hooks.HookGroup())
        layer = loaded(patcher).get_submodule(LAYER)
        for current in (None, hooks, None):
            patcher.apply_hooks(current)
            reads.append(layer.weight.clone())
    assert not torch.equal(*reads[:2])
    assert torch.equal(torch.stack(reads[3:]), torch.stack(reads[:3]))


@pytest.mark.parametrize("name", ["t2v", "t2v fp8"])
def test_bookkeeping_merges_nothing_and_finds_the_files_values(load, lora, merges, name):
    """The loader's own patcher shares the layers, and nodes go on using it while ours is loaded."""
    stock = load(name)
    layers = watched.layers_of(stock.model.diffusion_model)
    samples, unpatched = sample_weights(layers), values(layers[LAYER].weight).clone()
    keys = lora(stock, "style").patches.keys()
    model = loaded(patcher := ours(lora(stock)))
    assert lora(stock, "style").patches.keys() == keys
    assert sample_weights(layers) == samples
    assert all(x.shape and x.dtype and x.device == CPU for x in model.parameters() if x.ndim)
    # As the merge nodes do. Stock has no such list of a quantized model.
    for each in (stock, patcher) if name == "t2v" else ():
        assert torch.equal(values(each.get_key_patches()[KEY][0][0]), unpatched)
    assert merges == []


@pytest.mark.parametrize("how", ["stock loads it", "it is dropped"])
def test_afterwards_the_layers_are_as_they_were(load, lora, how):
    stock = load("t2v fp8")
    patcher, layer = ours(lora(stock)), stock.model.diffusion_model.get_submodule(LAYER)
    names, weight = set(vars(layer)), layer.weight
    loaded(patcher).get_submodule(LAYER)(INPUT)
    if how == "it is dropped":
        del patcher
        gc.collect()
    else:
        stock.unpatch_model(unpatch_weights=False)  # How loading begins.
    assert (set(vars(layer)), stock.backup) == (names, {})
    assert layer.weight is weight
    assert torch.equal(
        *(loaded(lora(x, "style")).get_submodule(LAYER)(INPUT) for x in (stock, load("t2v fp8")))
    )


def through_a_view_that_is_kept(model):
    row = model.get_submodule(LAYER).weight[3]
    assert len([x + 0 for x in model.parameters()]) > merge_on_read.MAX_KEPT_WEIGHTS
    row[5] += 1


WRITES = {
    "in place": lambda model: model.get_submodule(LAYER).weight.data.mul_(2),
    "by index": lambda model: model.get_submodule(LAYER).weight.__setitem__((3, 5), 1.0),
    "through a view": lambda model: model.get_submodule(LAYER).weight.view(-1)[1000:1001].mul_(2),
    "through a view that is kept": through_a_view_that_is_kept,
    "its data": lambda model: setattr(model.get_submodule(LAYER).weight, "data", torch.ones(96, 384)),
}


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("how", WRITES)
def test_a_write_to_a_weight_lasts_as_in_stock_and_keeps_the_workers_out(load, lora, how, has_lora):
    """A LoRA is then added. Stock merges all the weights again that had patches."""
    outputs = []
    for make in (lambda x: x, ours):
        patcher = make(lora(load("t2v")) if has_lora else load("t2v"))
        layer = (model := loaded(patcher)).get_submodule(LAYER)
        outputs.append([layer(INPUT)])
        WRITES[how](model)
        outputs[-1].append(layer(INPUT))
        if make is ours:
            with pytest.raises(UnsupportedError, match=f"edited the weight '{KEY}' in place"):
                patcher.interception.weights.release(patcher)
        patcher.unpatch_model()
        loaded(patcher := lora(patcher, "style"))
        outputs[-1].append(layer(INPUT))
    assert not torch.equal(*outputs[0][:2])
    assert torch.equal(*map(torch.stack, outputs))


COPIES = {
    "for training": lambda patcher: patcher.clone(force_deepcopy=True),
    "for another GPU": lambda patcher: patcher.deepclone_multigpu(CPU),
}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_the_model_is_stocks(load, lora, how, is_loaded):
    def output(patcher):
        return loaded(patcher).get_submodule(LAYER)(INPUT)

    stock, patcher = lora(lora(load("t2v")), "style"), lora(ours(lora(load("t2v"))), "style")
    expected = output(COPIES[how](stock))
    if is_loaded:
        loaded(patcher)
    copied = COPIES[how](patcher)
    assert (type(copied), copied.model is patcher.model) == (type(stock), False)
    assert torch.equal(output(copied), expected)
    assert torch.equal(output(again := ours(copied)), expected)
    assert type(again) is type(patcher)
    assert torch.equal(output(patcher), output(stock))


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_our_loaders_model_is_the_stock_loaders(base, load, lora, how):
    patcher = ours(load_file(base / "models/diffusion_models/t2v.safetensors", "fp8_e4m3fn"))
    copies = [COPIES[how](lora(x)) for x in (patcher, load("t2v", dtype=torch.float8_e4m3fn))]
    assert torch.equal(*(loaded(x).get_submodule(LAYER)(INPUT) for x in copies))
