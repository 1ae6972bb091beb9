"""Single files and original folders, against the stock model with the same weights."""

import json
import os

import pytest
import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

from support import models
from support.matrix import matrix
from support.models import assert_same, distance, request
from support.processes import children
from testbed import files
from wan_sp import WanSPError, WanSPPipeline
from wan_sp.models.loading.checkpoint import read_model
from wan_sp.weights import PLACEMENTS


@matrix(form=files.FORMATS + files.LOW_BIT_FORMATS, placement=PLACEMENTS, degree=[2, 3])
def test_each_format_and_placement_equals_stock_with_and_without_a_lora(
    single_file, load_only, forward, form, placement, degree
):
    path, stock = single_file(form)
    pipe = load_only(path, degree, weight_placement=placement)
    before = forward(pipe.transformer)
    assert_same(before, forward(stock))

    lora, added = files.distillation_lora(stock)
    pipe.load_lora_weights(lora, adapter_name="fast")
    assert_same(forward(pipe.transformer), forward(files.changed(stock, (1, added))))
    pipe.set_adapters("fast", 0.5)
    assert_same(forward(pipe.transformer), forward(files.changed(stock, (0.5, added))))
    pipe.unload_lora_weights()
    assert torch.equal(forward(pipe.transformer), before)


def test_these_files_have_the_names_that_diffusers_expects_of_real_ones():
    model, vae = models.transformer("i2v"), models.vae(num_res_blocks=2)
    theirs = {files.original(name): x for name, x in model.state_dict().items()}
    torch.testing.assert_close(
        single_file_utils.convert_wan_transformer_to_diffusers(theirs), model.state_dict()
    )
    torch.testing.assert_close(
        single_file_utils.convert_wan_vae_to_diffusers(files.original_vae(vae)), vae.state_dict()
    )


@pytest.mark.parametrize("kind", ["a14b", "flf2v", "5b-i2v"])
def test_a_pipeline_of_single_files_makes_the_stock_video(load, stock, video, tmp_path, kind):
    parts = {name: x for name, x in stock(kind).components.items() if x is not None}
    paths = {
        name: files.write_transformer(tmp_path / f"{name}.safetensors", parts[name], "fp32")
        for name in {"transformer", "transformer_2"} & parts.keys()
    }
    torch.save(files.original_vae(parts["vae"]), tmp_path / "Wan_VAE.pth")
    pipe = load(kind, **paths, vae=str(tmp_path / "Wan_VAE.pth"))
    assert_same(pipe(**request(kind)).frames, video(kind))


def test_an_original_sharded_folder_loads(load_only, forward, tmp_path):
    stock = models.transformer(num_attention_heads=6)
    tensors = {files.original(name): x for name, x in stock.state_dict().items()}
    homes = {
        key: f"diffusion_pytorch_model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(tensors)
    }
    for home in set(homes.values()):
        save_file({key: x for key, x in tensors.items() if homes[key] == home}, tmp_path / home)
    (tmp_path / "diffusion_pytorch_model.safetensors.index.json").write_text(
        json.dumps({"weight_map": homes})
    )
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "WanModel", "dim": 72, "num_heads": 6}))
    assert_same(forward(load_only(tmp_path).transformer), forward(stock))


def test_the_header_may_give_the_number_of_heads(tmp_path):
    tensors = {files.original(name): x for name, x in models.transformer().state_dict().items()}
    save_file(tensors, tmp_path / "wan", {"config": json.dumps({"transformer": {"num_heads": 3}})})
    assert read_model(WanTransformer3DModel, tmp_path / "wan").config["attention_head_dim"] == 16


def test_a_2_2_vae_gets_the_real_statistics(tmp_path):
    save_file(files.original_vae(models.vae("2.2")), tmp_path / "vae")
    config = read_model(AutoencoderKLWan, tmp_path / "vae").config
    assert (config["latents_mean"][0], config["latents_std"][47], config["scale_factor_spatial"]) == (
        -0.2289,
        0.7744,
        16,
    )


def test_a_folder_of_pickled_weights_still_loads(stock, load, video, tmp_path):
    stock().transformer.save_pretrained(tmp_path / "transformer", safe_serialization=False)
    stock(transformer=None).save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(
        json.dumps(index | {"transformer": ["diffusers", "WanTransformer3DModel"]})
    )
    assert_same(WanSPPipeline.from_pretrained(tmp_path, devices="cpu")(**request()).frames, video())


@pytest.mark.parametrize(("form", "most"), [("scaled fp8", 0.26), ("int8", 0.26), ("gguf", 0.22)])
def test_quantized_weights_stay_quantized_through_a_cast(single_file, load_only, forward, form, most):
    path, stock = single_file(form)
    model = load_only(path, 1).to(torch.float64).to(torch.float32).transformer
    assert_same(forward(model), forward(stock))
    ours, dense = (sum(x.nbytes for x in each.blocks.parameters()) for each in (model, stock))
    assert ours <= most * dense


@pytest.mark.parametrize("form", ["scaled fp8", "gguf"])
def test_bf16_is_as_near_to_fp32_as_stock(single_file, load_only, tmp_path, form):
    path, exact = single_file(form)
    exact.save_pretrained(tmp_path)
    inputs = models.transformer_inputs("t2v", 1, 3, 6, 10)
    halved = {name: x if name == "timestep" else x.bfloat16() for name, x in inputs.items()}
    ours = load_only(path, torch_dtype=torch.bfloat16).transformer(**halved).sample
    stock = WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)(**halved).sample
    assert distance(ours, exact(**inputs).sample) <= 2 * distance(stock, exact(**inputs).sample)


@pytest.mark.parametrize("form", ["fp8", "scaled fp8", "comfy fp8"])
def test_fp8_matmul_rounds_the_inputs_of_the_blocks_layers_and_nothing_else(single_file, load_only, form):
    path, stock = single_file(form)
    layer, x = load_only(path, 1, fp8_matmul=True).transformer.blocks[1].attn1.to_v, models.randn(2, 5, 256)
    scale = 0.05 if form == "comfy fp8" else 1.0
    assert_same(layer(x), stock.blocks[1].attn1.to_v((x / scale).to(files.FP8).float() * scale))


def test_fp8_matmul_says_when_it_cannot_be_used(single_file, load_only):
    with pytest.warns(UserWarning, match="fp8_matmul is not used") as caught:
        load_only(single_file("int8")[0], fp8_matmul=True)
    assert len(caught) == 1


@pytest.mark.parametrize("form", ["scaled fp8", "nvfp4"])
def test_what_is_saved_is_dequantized_and_opens_in_stock(single_file, load, forward, tmp_path, form):
    path, stock = single_file(form)
    load(transformer=path, weight_placement="shard").save_pretrained(tmp_path)
    assert_same(forward(WanPipeline.from_pretrained(tmp_path).transformer), forward(stock), 1e-6)
    (saved,) = tmp_path.glob("transformer/*.safetensors")
    assert load_file(saved).keys() == stock.state_dict().keys()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def noted(**notes):
    layers = json.dumps({"layers": {"blocks.0.ffn.0": notes}})
    return lambda good, bad: save_file(load_file(good), bad, {"_quantization_metadata": layers})


def edited(edit):
    return lambda good, bad: save_file(edit(load_file(good)), bad)


BAD_FILES = {
    "does not exist": lambda good, bad: None,
    "is cut short": lambda good, bad: bad.write_bytes(good.read_bytes()[:-10]),
    "is not a safetensors": lambda good, bad: bad.write_text("<!doctype html>"),
    "is a Git LFS pointer": lambda good, bad: bad.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "holds a Wan VAE, not": edited(lambda _: files.original_vae(models.vae())),
    "holds a LoRA, not": edited(lambda _: files.distillation_lora(models.transformer())[0]),
    "holds another architecture": edited(lambda _: {"double_blocks.0.img_mod.lin.weight": torch.zeros(1)}),
    "such as 'vace_blocks": edited(lambda good: good | {"vace_blocks.0.modulation": torch.zeros(1)}),
    "is missing": edited(lambda good: {key: x for key, x in good.items() if key != "blocks.1.ffn.2.bias"}),
    "scales for blocks": edited(lambda good: good | {"blocks.0.ffn.0.scale_weight": torch.ones(2, 16)}),
    "quantized with convrot_w4a4, which we do not read": noted(format="convrot_w4a4"),
    "quantized with nvfp4, but its weight or scales do not fit": noted(format="nvfp4"),
    "quantized with mxfp8, but its weight or scales do not fit": noted(format="mxfp8"),
    "quantized with convrot on": noted(format="float8_e4m3fn", convrot=True),
    "could run code": lambda good, bad: torch.save({"weights": Trap()}, bad),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_before_any_worker_starts(single_file, folder, tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    BAD_FILES[message](single_file("scaled fp8")[0], tmp_path / "bad")
    before = children()
    with pytest.raises(WanSPError, match=message):
        WanSPPipeline.from_pretrained(folder(), transformer="bad", sp_degree=5, devices="cpu")
    assert children() == before
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("kept", [20, 2000, -200])
def test_a_gguf_that_is_cut_short_is_named(single_file, load_only, tmp_path, kept):
    (tmp_path / "cut").write_bytes(single_file("gguf")[0].read_bytes()[:kept])
    with pytest.raises(WanSPError, match="is cut short"):
        load_only(tmp_path / "cut")


def test_a_file_that_is_written_to_while_in_use_is_an_error(single_file, load_only, forward, tmp_path):
    (path := tmp_path / "wan").write_bytes(single_file("bf16")[0].read_bytes())
    model = load_only(path, 1, weight_placement="offload").transformer
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(bytes(100))
    with pytest.raises(WanSPError, match="was written to while in use"):
        forward(model)


def test_a_second_expert_that_would_never_run_is_refused(single_file, load):
    with pytest.raises(WanSPError, match="has one expert"):
        load(transformer_2=single_file("fp32")[0])
