"""What we cannot read or run is named for what it is, from the header."""

import json
import random
import shutil
import struct

import gguf
import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import load_file, save_file

from support import models
from testbed import files
from wan_sp import WanSPError, WanSPPipeline
from wan_sp.models.loading.checkpoint import read_model, skeleton

LAYER = "blocks.0.self_attn.q"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return files.write_transformer(tmp_path_factory.mktemp("good") / "wan", models.transformer(), "fp32")


def refused(path, message, model_cls=WanTransformer3DModel):
    with pytest.raises(WanSPError, match=message) as caught:
        read_model(model_cls, path)
    assert path.name in str(caught.value)
    assert "KeyError" not in str(caught.value)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize(
    ("key", "message"),
    {
        "casual_audio_encoder.encoder.final_linear.weight": "S2V",
        "control_adapter.conv.weight": "Fun Camera",
        "ref_conv.weight": "Fun Control",
        "audio_proj.audio_proj_glob_1.layer.bias": "HuMo",
        "blocks.0.audio_cross_attn.q_linear.weight": "MultiTalk or InfiniteTalk",
        "patch_embedding_pose.weight": r"\(SCAIL\)",
        "patch_embedding_mask.weight": "SCAIL-2",
        "patch_embedding_global.weight": "WanDancer",
        "face_adapter.fuser_blocks.0.k_norm.weight": "Animate under its original names",
        f"{LAYER}.weight._data": "quantized with quanto",
        f"{LAYER}.weight.quant_state.bitsandbytes__nf4": "quantized with bitsandbytes",
        f"{LAYER}.SCB": "quantized with bitsandbytes",
        f"{LAYER}._weight_qdata": "quantized with torchao",
        f"{LAYER}.wscales": "quantized with Nunchaku",
        f"{LAYER}.qweight": "quantized with GPTQ or AWQ",
        f"{LAYER}.quantized_weight_values": "quantized with FourOverSix",
        f"{LAYER}.weight_scale_inv": "change a layer .* such as .*weight_scale_inv",
        "blocks.0.modulation.scale": "change a layer",
        "blocks.0.norm1.weight": "change a layer",
        "img_emb.proj.1.weight": "layers that its config leaves out",
        f"{LAYER}.input_scale": "several scales for one input",
        f"{LAYER}.weight_scale": "scales for blocks",
        f"{LAYER}.comfy_quant": "quantization notes of .* are damaged",
    }.items(),
)
def test_a_tensor_that_matters_is_not_ignored(good, tmp_path, prefix, key, message):
    tensors = load_file(good) | {key: torch.full((3, 3), 2.0, dtype=torch.bfloat16)}
    save_file({prefix + key: x for key, x in tensors.items()}, tmp_path / "bad")
    refused(tmp_path / "bad", message)


def test_a_part_of_a_model_is_named(tmp_path):
    vace = {files.original(name): x for name, x in models.transformer("vace").state_dict().items()}
    parts = {
        "a VACE module without its base model": {
            key: x for key, x in vace.items() if key.startswith("vace_")
        },
        "a MultiTalk or InfiniteTalk module": {"audio_proj.proj1.weight": torch.ones(1)},
        "a text encoder": {"encoder.block.0.layer.0.SelfAttention.q.weight": torch.ones(1)},
        "'proj_out.weight' is missing": {key: x for key, x in vace.items() if key != "head.head.weight"},
    }
    for message, tensors in parts.items():
        save_file(tensors, tmp_path / "part")
        refused(tmp_path / "part", message)


def test_a_2_d_patch_embedding_is_named(good, tmp_path):
    tensors = load_file(good)
    save_file(
        tensors | {"patch_embedding.weight": tensors["patch_embedding.weight"].flatten(1)}, tmp_path / "bad"
    )
    refused(tmp_path / "bad", r"a 2-D patch embedding, of shape \(48, 64\)")


def with_metadata(**metadata):
    return lambda header: header | {"__metadata__": metadata}


def with_config(**config):
    return with_metadata(config=json.dumps({"transformer": config}))


def with_entry(**changes):
    return lambda header: header | {f"{LAYER}.bias": header[f"{LAYER}.bias"] | changes}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: json.dumps(header).encode()[:-9], "header is not valid JSON"),
        (lambda header: b"\xff" * 64, "header is not valid JSON"),
        (lambda header: b'{"a":' + b"[" * 100_000, "header is not valid JSON"),
        (lambda header: [header], "header is not a JSON object"),
        (lambda header: header | {"a": 1}, "no valid dtype, shape and offsets for 'a'"),
        (lambda header: header | {"__metadata__": [1]}, "metadata is not a JSON object"),
        (with_entry(shape=[2**40]), "does not fit the data"),
        (with_entry(shape=[0, 2**62, 2**62], data_offsets=[0, 0]), "no valid shape"),
        (with_entry(shape=[-48, -1]), "no valid shape"),
        (with_entry(data_offsets=[-192, 0]), "no valid dtype, shape and offsets"),
        (with_entry(data_offsets=[4, 196]), "overlap"),
        (with_entry(dtype="F4"), "holds F4 tensors"),
        (with_metadata(config="{"), "'config' in the header .*not valid JSON"),
        (with_metadata(config="[]"), "'config' in the header .*not a JSON object"),
        (with_metadata(config='{"transformer": 3}'), "'transformer' is not a JSON object"),
        (with_metadata(_quantization_metadata="{"), "'_quantization_metadata' in the header"),
        (with_metadata(_quantization_metadata='{"layers": []}'), "'layers' is not a JSON object"),
        (with_metadata(_quantization_metadata=json.dumps({"layers": {LAYER: 3}})), "notes of .* are damaged"),
        (with_config(num_heads=0), "num_heads=0 does not divide"),
        (with_config(num_heads="3"), "num_heads='3' does not divide"),
        (with_config(num_heads=10**8), "declares num_heads=100000000"),
        (with_config(num_layers=10**8), "declares num_layers=100000000"),
        (with_config(num_layers=1), "has 2 blocks, but its config says 1"),
    ],
)
def test_a_bad_header_is_named(good, tmp_path, edit, message):
    refused(files.rewrite_header(good, tmp_path / "bad", edit), message)


def gguf_start(tensors=0, fields=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields)


def gguf_array(item_type, count):
    return gguf_start(fields=1) + struct.pack("<QcIIQ", 1, b"a", gguf.GGUFValueType.ARRAY, item_type, count)


@pytest.fixture
def _little_memory():
    """Make a refusal that fails a MemoryError, rather than the end of the machine's memory."""
    psutil, resource = pytest.importorskip("psutil"), pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_AS)
    most = psutil.Process().memory_info().vms + 2**31
    is_limited = 0 <= before[0] < most
    resource.setrlimit(resource.RLIMIT_AS, before if is_limited else (most, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.usefixtures("_little_memory")
@pytest.mark.parametrize("padding", [0, 2**20])
@pytest.mark.parametrize(
    "start",
    [
        gguf_array(gguf.GGUFValueType.UINT8, 2**40),
        gguf_array(gguf.GGUFValueType.STRING, 2**40),
        gguf_start(tensors=2**40),
        gguf_start(fields=2**40),
        gguf_start(fields=1) + struct.pack("<Q", 2**40),
        gguf_start(tensors=1) + struct.pack("<QcI", 1, b"a", 2**31),
        struct.pack("<Q", 2**40) + b"{}",
    ],
    ids=["array", "strings", "tensors", "fields", "name", "dimensions", "safetensors"],
)
def test_a_header_that_declares_an_absurd_count_is_refused(tmp_path, start, padding):
    (tmp_path / "bad").write_bytes(start + bytes(padding))
    refused(tmp_path / "bad", r"its header declares \d{10}")


@pytest.mark.usefixtures("_little_memory")
@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("transformer", {"num_layers": 10**8}, "declares num_layers=100000000"),
        ("transformer", {"num_layers": 10**8, "quantization_config": {}}, "declares num_layers=100000000"),
        ("transformer", {"rope_max_seq_len": 10**10}, "declares rope_max_seq_len"),
        ("transformer", {"num_attention_heads": 10**5, "attention_head_dim": 10**3}, "has the wrong shape"),
        ("transformer", {"vace_layers": [0] * 10**4}, "10000 items in vace_layers"),
        ("transformer", {"num_layers": "2"}, "config does not fit"),
        ("transformer", {"num_layers": 3}, "'blocks.2.* is missing"),
        ("transformer", {"num_layers": 1}, "more blocks than its config says, such as 'blocks.1"),
        ("transformer", {"cross_attn_norm": False}, "such as 'blocks.0.norm2"),
        ("vae", {"num_res_blocks": 10**8}, "declares num_res_blocks=100000000"),
        ("vae", {"dim_mult": [1] * 10**4}, "10000 items in dim_mult"),
        ("vae", {"dim_mult": [1, 1, 1, 10**8]}, "declares dim_mult=100000000"),
        ("vae", {"base_dim": 10**5}, "is not a Wan VAE that we can run"),
        ("vae", {"temperal_downsample": [False] * 3}, "config leaves out, such as .*time_conv"),
    ],
)
def test_a_config_that_is_absurd_or_not_the_files_own_is_refused(folder, tmp_path, part, changes, message):
    shutil.copytree(folder(), tmp_path, dirs_exist_ok=True)
    file = tmp_path / part / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(WanSPError, match=message):
        WanSPPipeline.from_pretrained(tmp_path, sp_degree=1, devices="cpu")


@pytest.mark.usefixtures("_little_memory")
def test_an_absurd_config_is_refused_without_its_weights_too():
    with pytest.raises(WanSPError, match="declares num_layers=100000000"):
        skeleton(WanTransformer3DModel, {"num_layers": 10**8})


def test_a_gguf_shape_that_is_not_the_tensors_is_named(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "bad", "wan")
    writer.add_array("comfy.gguf.orig_shape.a", (3, 100))
    writer.add_tensor("a", torch.ones(1, 256).numpy())
    refused(files.finish_gguf(writer, tmp_path / "bad"), r"the shape \(3, 100\) does not fit the data of 'a'")


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {"a": 1}}])
def test_a_damaged_index_is_named(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path, "does not list the files")


def test_a_torch_file_that_we_cannot_choose_from_or_read_is_named(good, tmp_path):
    state = models.vae().state_dict()
    contents = {
        r"several models, \['a', 'b'\]; name one, as in bad:a": {"a": state, "b": state},
        "not a table of weights": [state],
        "no dense values": {key: x.to("meta") for key, x in state.items()},
    }
    for message, content in contents.items():
        torch.save(content, tmp_path / "bad")
        refused(tmp_path / "bad", message, AutoencoderKLWan)
    with pytest.raises(WanSPError, match="holds only one model; leave ':generator' out"):
        read_model(WanTransformer3DModel, good.with_name("wan:generator"))


@pytest.mark.usefixtures("_little_memory")
@pytest.mark.parametrize("form", ["comfy fp8", "gguf"])
def test_random_damage_to_a_header_is_harmless_or_our_error(tmp_path, form):
    model = models.transformer(num_attention_heads=2, attention_head_dim=16, ffn_dim=32, num_layers=1)
    raw = files.write_transformer(tmp_path / "good", model, form).read_bytes()
    draws, refusals = random.Random(0), 0
    for _ in range(100):
        damaged = bytearray(raw)
        damaged[draws.randrange(2500)] = draws.choice([0, 1, 255, *b'09"[,'])
        (tmp_path / "bad").write_bytes(damaged)
        try:
            read_model(WanTransformer3DModel, tmp_path / "bad")
        except WanSPError:
            refusals += 1
    assert refusals > 50
