"""A private name that ComfyUI no longer has stops only what needs it, with a message that names it."""

import logging
import os
import re
import shutil
from pathlib import Path

import pytest

import testbed.comfyui.in_process  # noqa: F401 - before ComfyUI

# isort: split
import comfy.quant_ops
import comfy.sd
import comfy.utils
from comfyui_version import __version__ as version

from support.comfyui.changes import hooked
from testbed.comfyui.families import GRAPHS
from testbed.comfyui.graphs import Ours, Parallelized, Stock, assert_same, decode, latent, lora, sample
from testbed.comfyui.server import ROOT, NodeError, Server
from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.comfy.attention import check_kernel
from wan_sp.nodes.comfy.attributes import AS_STRINGS, OF_FP8_LAYERS
from wan_sp.nodes.host import first_use, model_needs
from wan_sp.nodes.host.extension import WanSPParallelize
from wan_sp.nodes.host.settings import Settings

RENAMED = {
    "CompressedTimestep": "TimestepByFrame",
    "repeat_e": "spread_e",
    "model_prefetch": "block_prefetch",
    "COMPILE_KEY": "WRAPPER_KEY",
    "REGISTERED_ATTENTION_FUNCTIONS": "KERNELS_BY_NAME",
    "get_key_weight": "weight_at",
    "memory_used_decode": "bytes_to_decode",
    "attention_pytorch": "attention_torch",
}


@pytest.fixture(scope="module")
def renamed(base, tmp_path_factory):
    """A server, with its workers, on a copy of ComfyUI that has these names changed everywhere."""
    copy = tmp_path_factory.mktemp("renamed") / "ComfyUI"
    shutil.copytree(os.environ["COMFYUI_DIR"], copy, ignore=shutil.ignore_patterns(".git"))
    names, found = re.compile(rf"\b({'|'.join(RENAMED)})\b"), set()
    for file in copy.rglob("*.py"):
        if in_file := names.findall(source := file.read_text("utf-8")):
            found.update(in_file)
            file.write_text(names.sub(lambda match: RENAMED[match[0]], source), "utf-8")
    assert found == set(RENAMED)
    (copy / "comfy/model_prefetch.py").rename(copy / "comfy/block_prefetch.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMFYUI_DIR", str(copy))
        server = Server(base)
    with server:
        yield server


@pytest.mark.parametrize(
    ("graph", "node", "words"),
    [
        (decode(Ours(2).vae(), latent()), "WanSPVAELoader", "vae.memory_used_decode, which wan-sp needs"),
        (
            sample(Ours(2, attention_backend="native").model("t2v")),
            "WanSPModelLoader",
            "comfy.ldm.modules.attention.attention_pytorch, which wan-sp needs for attention_backend",
        ),
    ],
    ids=["the VAE", "a setting"],
)
def test_our_loaders_are_refused_if_they_need_a_lost_name(renamed, graph, node, words):
    with pytest.raises(NodeError) as raised:
        renamed.run(graph)
    assert raised.value.node == node
    assert raised.value.message.startswith(f"ComfyUI {version} has no {words}")
    assert "; update wan-sp and ComfyUI, or " in raised.value.message


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (
            GRAPHS["ltx23"]("ltx23"),
            "comfy.ldm.lightricks.av_model.CompressedTimestep, which wan-sp needs for LTX-2",
        ),
        (lambda loaders: decode(loaders.vae(), latent()), "vae.memory_used_decode, which wan-sp needs"),
        (hooked(), "comfy.model_patcher.get_key_weight, which wan-sp needs for hook"),
    ],
    ids=["a family", "the VAE", "a kind of patch"],
)
def test_what_needs_a_lost_name_runs_on_one_gpu(renamed, graph, words):
    expected, start = renamed.run(graph(Stock())), len(renamed.log)
    assert_same(renamed.run(graph(Parallelized(2))), expected)
    assert f"On one GPU, as in stock ComfyUI. | ComfyUI {version} has no {words}" in renamed.log[start:]


def test_the_other_families_give_the_stock_result(renamed):
    graphs = [GRAPHS[name](name) for name in ("ltxv", "h3", "hunyuan")]
    for graph in (lambda loaders: sample(lora(loaders.model("t2v"))), *graphs):
        assert_same(renamed.run(graph(Parallelized(2))), renamed.run(graph(Stock())))
        assert len(renamed.workers) == 2
    assert renamed.log.count(f"ComfyUI {version} has no comfy.ldm.wan.model.repeat_e, so the workers") == 1


# In this process, where a name can be taken from one object.


def load(base, name):
    return comfy.sd.load_diffusion_model(str(base / f"models/diffusion_models/{name}.safetensors"))


def parallelize(patcher):
    return WanSPParallelize.execute(patcher, Settings(sp_degree=2))[0]


def load_vae(base):
    return comfy.sd.VAE(comfy.utils.load_torch_file(str(base / "models/vae/wan_2.1_vae.safetensors")))


@pytest.fixture
def assert_stays_for_lack_of(caplog):
    def check(patcher, name):
        with caplog.at_level(logging.INFO):
            assert parallelize(patcher) is patcher
        assert f"ComfyUI {version} has no {name}, which" in caplog.text

    return check


@pytest.mark.parametrize(
    "name",
    [
        "comfy.quant_ops.QuantizedTensor",  # It is looked up as a module of ours is imported.
        "comfy.model_patcher.move_weight_functions",  # Only a worker calls it.
        "comfy.model_patcher.ModelPatcher.partially_load",  # Our override would never be called.
        "comfy.model_base.BaseModel.load_model_weights",  # It is reached through a variable.
        "comfy.utils.load_torch_file",  # It is replaced, and never called.
        "comfy.model_management.unet_manual_cast",
    ],
)
def test_a_name_that_all_models_need_leaves_the_vae_alone(base, monkeypatch, assert_stays_for_lack_of, name):
    patcher, vae = load(base, "t2v"), load_vae(base)
    owner, _, leaf = name.rpartition(".")
    monkeypatch.delattr(comfy_names.find(owner), leaf)
    assert_stays_for_lack_of(patcher, name)
    if leaf != "QuantizedTensor":  # A VAE's weights may be quantized too.
        assert first_use.module("vae").parallelize(vae, "auto", None, Settings(sp_degree=2)) is not vae


@pytest.mark.parametrize(
    ("file", "owner", "leaf", "name"),
    [
        ("t2v", "", "weight_wrapper_patches", "patcher.weight_wrapper_patches"),
        ("t2v", "model", "current_patcher", "patcher.model.current_patcher"),
        ("t2v", "model.diffusion_model", "blocks", "WanModel.blocks"),
        (
            "t2v fp8",
            "model.diffusion_model.blocks.1.ffn.0",
            "_full_precision_mm_config",
            "Linear._full_precision_mm_config",
        ),
    ],
)
def test_an_attribute_of_a_patcher_or_a_layer_is_named(
    base, assert_stays_for_lack_of, file, owner, leaf, name
):
    patcher = load(base, file)
    holder = comfy.utils.get_attr(patcher, owner) if owner else patcher
    value = getattr(holder, leaf)
    delattr(holder, leaf)
    assert_stays_for_lack_of(patcher, name)
    setattr(holder, leaf, value)
    assert parallelize(patcher) is not patcher


def test_a_name_that_one_format_needs_stops_only_its_files(base, monkeypatch, assert_stays_for_lack_of):
    in_nvfp4, in_fp8 = load(base, "nvfp4"), load(base, "t2v fp8")
    monkeypatch.delattr(comfy.quant_ops, "TensorCoreNVFP4Layout")
    assert_stays_for_lack_of(in_nvfp4, "comfy.quant_ops.TensorCoreNVFP4Layout")
    assert parallelize(in_fp8) is not in_fp8


def test_no_name_is_missing_from_a_comfyui_that_we_support(base, caplog):
    comfy_names._warn_once.cache_clear()
    for name in ("t2v", "int8 convrot", "ltxv", "ltx2", "ltx23", "h3", "hunyuan", "hunyuan 1.0", "flux"):
        assert parallelize(patcher := load(base, name)) is not patcher
    model_needs.check_patches(has_hooks=True, has_paged_loras=True)
    for backend in ("native", "sage", "flash", "xformers", "_flash_3", "cudnn", "int8"):
        check_kernel(backend)
    assert [x.message for x in caplog.records if x.levelno >= logging.WARNING and "has no" in x.message] == []


def test_the_names_that_are_listed_by_hand_are_in_the_code():
    source = "".join(file.read_text("utf-8") for file in Path(ROOT, "nodes").glob("**/weights/*.py"))
    source = source.replace('f"{leaf}_function"', "weight_function bias_function")
    for name in (*AS_STRINGS, *OF_FP8_LAYERS):
        assert re.search(rf"\b{name.rpartition('.')[2]}\b", source), name
