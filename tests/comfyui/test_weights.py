"""Loading, merging and placing on one rank, in this process, against stock ComfyUI."""

import inspect
import os
import shutil
from functools import partial

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file as read_tensors
from safetensors.torch import save_file

import testbed.comfyui.in_process  # noqa: F401

# isort: split
import comfy.hooks
import comfy.model_management
import comfy.sd
import comfy_kitchen.tensor

from support import uploads
from support.comfyui.placed import placed
from support.matrix import matrix
from support.placement_suite import PlacementSuite, Subject
from testbed.room import limit
from wan_sp.models.loading.key_mapping import transformer_name
from wan_sp.nodes.comfy import folders as comfy_folders
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.weights.loading import keep_mapped, load_file, loader_of, sample_weights
from wan_sp.nodes.common.weights.patches import WeightPatches, patches_of, version_of
from wan_sp.nodes.common.weights.state_dicts import wan_prefix
from wan_sp.nodes.families import blocks_of
from wan_sp.nodes.host import next_model
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.weights.division import faster_streaming
from wan_sp.weights.edits import bytes_of
from wan_sp.weights.files import open_weights
from wan_sp.weights.parts import parts_of
from wan_sp.weights.placement import stays_mapped
from wan_sp.weights.placement_choice import Demand
from wan_sp.weights.streaming import BlockStream

PLACEMENTS = ["replicate", "shard", "offload"]
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _as_in_a_node():
    with torch.inference_mode():
        yield


@pytest.fixture
def path(base):
    return lambda name: base / "models/diffusion_models" / (name if "." in name else f"{name}.safetensors")


@pytest.fixture
def lora(base):
    def add(patcher, name="distilled", strength=1.0):
        tensors = read_tensors(base / f"models/loras/{name}.safetensors")
        return comfy.sd.load_lora_for_models(patcher, None, tensors, strength, 0)[0]

    return add


def stock_loader(path, **options):
    return comfy.sd.load_diffusion_model(str(path), options)


def forward(patcher, dtype=torch.float32, **more):
    generator = torch.Generator().manual_seed(0)
    x, text = (torch.randn(shape, generator=generator) for shape in ((1, 16, 2, 4, 6), (1, 8, 4096)))
    return patcher.model.diffusion_model(x.to(dtype), torch.tensor([500.0]), text.to(dtype), **more)


def in_stock(patcher, hooks=None, run=forward, **more):
    patcher.patch_model(CPU)
    patcher.apply_hooks(hooks)
    try:
        return run(patcher, **more)
    finally:
        patcher.unpatch_model(CPU)


class Rank:
    """What a worker does with a patcher of ComfyUI's process."""

    def __init__(self, patcher, placement="replicate", memory=None):
        self.patcher, self.placement = loader_of(patcher).load(), placement
        self.model = self.patcher.model.diffusion_model
        self.weights = placed(self.patcher, memory)
        self.weights.set_patches(patches_of(patcher))

    def run(self, fp8_matmul=None, may_overlap=True, **more):
        self.weights.prepare(Group(CPU), self.placement, fp8_matmul, Demand(0), may_overlap=may_overlap)
        try:
            return forward(self.patcher, **more)
        finally:
            self.was_written = self.weights.finish()


def mapped_share(patcher, path):
    maps = (x.addr for x in psutil.Process().memory_maps(grouped=False) if x.path == str(path))
    spans = [range(*(int(end, 16) for end in each.split("-"))) for each in maps]
    tensors = [x.source for weight in patcher.model.parameters() for x in parts_of(weight).tensors]
    inside = (x for x in tensors if any(x.data_ptr() in span for span in spans))
    return sum(x.nbytes for x in inside) / sum(x.nbytes for x in tensors)


def derive(source, target, change):
    with safe_open(source, "pt") as file:
        save_file(change(read_tensors(source)), target, file.metadata())
    return target


# Loading.


@pytest.mark.parametrize("name", ["t2v", "t2v fp8", "int8 convrot", "nvfp4"])
def test_a_stock_loaders_copy_goes_back_to_the_mapping_and_still_runs(path, name):
    patcher = stock_loader(path(name))
    expected = in_stock(patcher)
    keep_mapped(patcher, loader_of(patcher))
    assert mapped_share(patcher, path(name)) > 0.98
    assert torch.equal(in_stock(patcher), expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("t2v", "fp8_e4m3fn"), ("plain fp8", "default"), ("q8.gguf", "default")]
)
def test_weights_that_need_a_cast_stay_in_the_mapping_too(path, name, dtype):
    patcher = load_file(path(name), dtype)
    for each in (patcher, loader_of(patcher).load()):
        assert mapped_share(each, path(name)) > 0.9  # Only matrices do.


def test_the_plain_layers_of_a_quantized_file_stay_in_the_mapping_in_another_dtype(path, tmp_path):
    def halved(tensors):
        return {key: x.half() if x.dtype == torch.float32 and x.ndim else x for key, x in tensors.items()}

    file = derive(path("t2v fp8"), tmp_path / "mixed.safetensors", halved)
    rank = Rank(patcher := stock_loader(file))
    assert mapped_share(rank.patcher, file) > 0.9
    assert sample_weights(watched.layers_of(rank.model)) == sample_weights(
        watched.layers_of(patcher.model.diffusion_model)
    )
    torch.testing.assert_close(rank.run(), in_stock(patcher))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_samples_differ_for_an_edited_weight_alone_and_the_file_is_spared(path, is_dynamic):
    patcher, before = stock_loader(path("t2v"), dtype=torch.bfloat16), path("t2v").read_bytes()
    if is_dynamic:  # Its loader leaves each tensor in the file's dtype.
        patcher.model.load_model_weights(read_tensors(path("t2v")), assign=True)
    keep_mapped(patcher, loader := loader_of(patcher))
    model = patcher.model.diffusion_model
    model.patch_embedding.weight.data.mul_(2)
    ours, fresh = (
        sample_weights(watched.layers_of(x.model.diffusion_model)) for x in (patcher, loader.load())
    )
    assert {name for name in fresh if ours[name] != fresh[name]} == {"patch_embedding.weight"}
    assert path("t2v").read_bytes() == before


def test_a_worker_takes_the_dtypes_that_comfyuis_process_chose(path, monkeypatch):
    loader = loader_of(stock_loader(path("t2v")))
    monkeypatch.setattr(comfy.model_management.args, "bf16_unet", True)
    assert stock_loader(path("t2v")).model.get_dtype() == torch.bfloat16
    assert loader.load().model.get_dtype() == torch.float32


def renamed(tensors):
    return {transformer_name(key.removeprefix("model.diffusion_model.")): x for key, x in tensors.items()}


def unmarked(tensors):
    return {key: x for key, x in tensors.items() if not key.endswith(".comfy_quant")}


def with_another_model(tensors):
    return {f"generator.{key}": x for key, x in tensors.items()} | {"critic.weight": torch.ones(2, 2)}


@pytest.mark.parametrize(
    ("name", "change"),
    [("t2v", renamed), ("t2v fp8", renamed), ("t2v fp8", unmarked), ("t2v", with_another_model)],
)
def test_our_loader_reads_files_that_stock_does_not(path, tmp_path, name, change):
    ours = load_file(derive(path(name), tmp_path / "other.safetensors", change), "default")
    torch.testing.assert_close(Rank(ours).run(), in_stock(stock_loader(path(name))))


def test_our_loader_reads_unaligned_data(path, tmp_path):
    raw = path("t2v").read_bytes()
    size = int.from_bytes(raw[:8], "little")
    shifted = tmp_path / "shifted.safetensors"
    shifted.write_bytes((size + 1).to_bytes(8, "little") + raw[8 : 8 + size] + b" " + raw[8 + size :])
    assert torch.equal(Rank(load_file(shifted, "default")).run(), in_stock(stock_loader(path("t2v"))))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("t2v", "blocks.1.ffn.2.weight", None),
        ("t2v", "time_embedding.0.weight", None),
        ("t2v", "head.head.weight", None),
        ("t2v fp8", "blocks.1.ffn.2.weight", None),
        ("t2v", "blocks.1.ffn.2.weight", torch.ones(3, 3)),
    ],
)
def test_a_weight_that_is_missing_or_misshapen_is_named(path, tmp_path, name, key, value):
    def change(tensors):
        return {name: x for name, x in tensors.items() if not name.endswith(key)} | (
            {} if value is None else {key: value}
        )

    with pytest.raises(InputError, match=key):
        load_file(derive(path(name), tmp_path / "broken.safetensors", change), "default")


def test_our_loader_names_a_format_that_this_comfyui_does_not_read(path, tmp_path):
    note = torch.tensor(list(b'{"format": "w3a8_int8"}'), dtype=torch.uint8)
    file = derive(
        path("int8 convrot"), tmp_path / "new.safetensors", lambda x: x | {"blocks.1.ffn.0.comfy_quant": note}
    )
    assert wan_prefix(open_weights(file)) == ""  # The check before a prompt leaves it to the loaders.
    with pytest.raises(UnsupportedError, match=r"quantized with w3a8_int8.*update ComfyUI"):
        load_file(file, "default")


def test_offloading_notices_a_file_that_is_written_to(path, tmp_path):
    file = shutil.copy(path("t2v"), tmp_path / "copy.safetensors")
    rank = Rank(load_file(file, "default"), "offload")
    rank.run()
    os.utime(file, ns=(0, 0))
    with pytest.raises(InputError, match="written to while in use"):
        rank.run()


# Merging.


@matrix(placement=PLACEMENTS, name=["t2v", "t2v fp8", "int8 convrot", "mxfp8", "nvfp4"])
def test_each_change_of_loras_gives_the_stock_weights(path, lora, placement, name):
    plain = stock_loader(path(name))
    rank = Rank(plain, placement)
    for patcher in (lora(plain), lora(lora(plain, "style", 0.5), "lokr"), plain):
        rank.weights.set_patches(patches_of(patcher))
        expected = in_stock(patcher)
        for _ in range(2 + (placement == "offload")):  # They load, keep merged copies, and use those.
            torch.testing.assert_close(rank.run(), expected)
            assert not rank.was_written


@matrix(placement=PLACEMENTS, name=["convrot_w4a4", "asym_w4a8_int8", "w6a8_int8"])
def test_fewer_bits_take_a_lora_as_in_stock(path, lora, placement, name):
    if not path(name).exists():
        pytest.skip(f"this ComfyUI does not read {name}")
    expected = in_stock(lora(stock_loader(path(name)), "distilled wide"))
    rank = Rank(lora(load_file(path(name), "default"), "distilled wide"), placement)
    assert not torch.allclose(in_stock(stock_loader(path(name))), expected, atol=0.01)
    assert torch.equal(rank.run(), expected)


def in_six_bits(layout, x):
    if "bits" not in inspect.signature(layout.quantize).parameters:
        pytest.skip("this comfy-kitchen has no 6-bit weights")
    return layout.quantize(x, bits=6)


def in_awq(layout, x):
    """It needs calibration, so the codes and the scales are drawn instead."""
    (rows, width), codes = x.shape, torch.randint(-128, 128, (len(x), x.shape[1] // 2), dtype=torch.int8)
    scale, zeros = torch.rand(2, width // 64, rows)
    return codes, layout.Params(scale=scale, zeros=zeros, orig_dtype=x.dtype, orig_shape=tuple(x.shape))


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("TensorCoreConvRotW4A4Layout", lambda layout, x: layout.quantize(x)),
        ("AsymW4A8Int8Layout", lambda layout, x: layout.quantize(x)),
        ("AsymW4A8Int8Layout", in_six_bits),
        ("TensorCoreAWQW4A16Layout", in_awq),
    ],
    ids=["w4a4", "w4a8", "w6a8", "awq"],
)
def test_each_of_kitchens_layouts_is_whole_after_it_is_taken_apart(name, quantize):
    if not hasattr(comfy_kitchen.tensor, name):
        pytest.skip(f"this comfy-kitchen has no {name}")
    data, params = quantize(getattr(comfy_kitchen.tensor, name), torch.randn(64, 256))
    layer, weight = torch.nn.Module(), comfy_kitchen.tensor.QuantizedTensor(data, name, params)
    layer.weight, expected = torch.nn.Parameter(weight, requires_grad=False), weight.dequantize()
    parts, sample = parts_of(layer.weight), sample_weights({"": layer})
    copy = parts.copy_to(CPU)
    for part in parts.tensors:
        bytes_of(part.source).zero_()
    assert torch.equal(copy.dequantize(), expected)
    assert sample_weights({"": layer}) != sample


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_hooks_come_and_go_on_top_of_a_lora(base, path, lora, placement):
    patcher = lora(stock_loader(path("t2v"), dtype=FP8))
    hooks = comfy.hooks.create_hook_lora(read_tensors(base / "models/loras/style.safetensors"), 0.7, 0.0)
    patcher.register_all_hook_patches(
        hooks, comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model), {}, comfy.hooks.HookGroup()
    )
    rank, results, versions = Rank(patcher, placement), [], []
    for current in (None, hooks, None):
        patcher.current_hooks = current
        rank.weights.set_patches(patches_of(patcher))
        versions.append(version_of(patcher))
        results.append(rank.run())
        assert torch.equal(results[-1], in_stock(patcher, current))
    assert not torch.equal(*results[:2])
    assert versions[0] == versions[2] != versions[1]


def test_a_new_strength_leaves_the_weights_that_the_lora_does_not_change(path, lora):
    plain = stock_loader(path("t2v"))
    rank = Rank(lora(plain, "lokr"))
    rank.run()
    before = dict(rank.model.named_parameters(prefix="diffusion_model"))
    rank.weights.set_patches(patches_of(weaker := lora(plain, "lokr", 0.5)))
    rank.run()
    after = rank.model.named_parameters(prefix="diffusion_model")
    assert {name for name, x in after if x is not before[name]} == weaker.patches.keys()


def test_the_version_follows_the_weights_alone(path, lora):
    plain = stock_loader(path("t2v"))
    shifted, cast = plain.clone(), plain.clone()
    shifted.add_object_patch("model_sampling", object())
    cast.add_object_patch("manual_cast_dtype", torch.bfloat16)
    assert version_of(shifted) == version_of(plain)
    assert len({version_of(x) for x in (plain, cast, lora(plain), lora(plain, strength=0.5))}) == 4


def test_a_lora_on_a_replaced_layer_is_refused(path, lora):
    patcher = lora(stock_loader(path("t2v")))
    patcher.add_object_patch("diffusion_model.blocks.1.ffn.0", torch.nn.Linear(96, 384))
    patcher.patch_model(load_weights=False)
    with pytest.raises(UnsupportedError, match=r"blocks\.1\.ffn\.0"):
        version_of(patcher)


@matrix(placement=PLACEMENTS, name=["t2v", "t2v fp8"])
def test_a_compute_dtype_gives_the_stock_result(path, lora, placement, name):
    patcher = lora(stock_loader(path(name)))
    rank = Rank(patcher, placement)
    rank.run()
    patcher.set_model_compute_dtype(torch.bfloat16)
    rank.weights.set_patches(patches_of(patcher))
    assert torch.equal(rank.run(dtype=torch.bfloat16), in_stock(patcher, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("name", "options"), [("t2v fp8", {}), ("t2v", {"dtype": FP8, "fp8_optimizations": True})]
)
def test_fp8_matmul_overrides_comfyuis_choice_both_ways(path, monkeypatch, name, options):
    slow = stock_loader(path(name), **options)
    rank, exact = Rank(slow), in_stock(slow)
    asked_for, left_to_comfyui = rank.run(fp8_matmul=True), rank.run()
    monkeypatch.setattr(comfy.model_management, "SUPPORT_FP8_OPS", True)
    fast = stock_loader(path(name), **options)
    rank, rough = Rank(fast), in_stock(fast)
    assert torch.equal(left_to_comfyui, exact)
    assert torch.equal(rank.run(fp8_matmul=False), exact)
    assert torch.equal(rank.run(), rough)
    assert 0 < (asked_for - exact).norm() < 1.5 * (rough - exact).norm()


# Placing.


class TestComfyUI(PlacementSuite):
    @pytest.fixture
    def build(self, path, lora):
        def build(placement, memory=None, is_plain=False):
            name = "deep" if is_plain else "t2v fp8"
            patcher = stock_loader(path(name)) if is_plain else lora(stock_loader(path(name)))
            rank, tolerances = Rank(patcher, placement, memory), {"rtol": 0, "atol": 0} if is_plain else {}

            return Subject(
                rank.weights,
                rank.model.blocks,
                rank.run,
                partial(torch.testing.assert_close, expected=in_stock(patcher), **tolerances),
                lambda: patcher.model.diffusion_model.blocks,
                lambda: 1 - mapped_share(rank.patcher, path(name)),
            )

        return build


@matrix(placement=PLACEMENTS, leaf=["ffn.0.weight", "modulation"], how=["in place", "new data"])
def test_a_write_in_a_forward_is_noticed_and_undone(path, placement, leaf, how):
    def write(*_):
        x = rank.model.blocks[1].get_parameter(leaf)
        x.data.mul_(0.5) if how == "in place" else setattr(x, "data", x * 0.5)

    rank = Rank(stock_loader(path("t2v")), placement)
    expected = rank.run()
    with rank.model.blocks[1].ffn.register_forward_pre_hook(write):
        rank.run()
    assert rank.was_written
    assert torch.equal(rank.run(), expected)
    assert not rank.was_written


@pytest.mark.parametrize("placement", ["shard", "offload"])
def test_outside_its_block_a_matrix_is_refused_by_name_and_the_rest_are_there(path, placement):
    patcher = stock_loader(path("t2v"))
    rank, x = Rank(patcher, placement), torch.ones(1, 96)
    expected, block = rank.run(), rank.model.blocks[2]
    assert torch.equal(block.modulation, patcher.model.diffusion_model.blocks[2].modulation)
    assert block.norm3(x).isfinite().all()
    with rank.model.blocks[0].ffn.register_forward_pre_hook(lambda *_: block.ffn(x)):  # noqa: SIM117
        with pytest.raises(UnsupportedError, match=r"blocks\.2\.ffn\.0\.weight"):
            rank.run()
    assert torch.equal(rank.run(), expected)


def test_each_of_vaces_blocks_is_fetched_once_and_ahead_for_two_controls(path, monkeypatch):
    patcher, events = stock_loader(path("vace")), []
    inputs = {"vace_context": torch.randn(1, 2, 96, 2, 4, 6), "vace_strength": [1.0, 0.5]}
    rank, start = Rank(patcher, "offload"), BlockStream._start
    monkeypatch.setattr(BlockStream, "_start", lambda self, n: events.append(n) or start(self, n))
    blocks_of(rank.model)[0].register_forward_hook(lambda *_: events.append("the first has run"))
    assert torch.equal(rank.run(**inputs), in_stock(patcher, **inputs))
    assert events == [0, 1, "the first has run", 2, 3, 4, 5]


@pytest.mark.parametrize("placement", ["replicate", "shard"])
def test_the_first_gguf_block_runs_before_the_last_has_been_read(path, lora, monkeypatch, placement):
    rank = Rank(lora(load_file(path("q8.gguf"), "default"), "distilled q8"), placement)
    expected = in_stock(lora(stock_loader(path("q8 dequantized")), "distilled q8"))
    gate = uploads.Gate(monkeypatch, after=1)
    rank.model.blocks[0].register_forward_hook(gate.open)
    torch.testing.assert_close(rank.run(), expected)
    assert (gate.passed_when_opened, gate.passed, uploads.threads()) == (1, len(rank.model.blocks), [])


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_new_patches_reach_the_blocks_that_a_cancelled_forward_did_not_load(path, lora, placement):
    plain = stock_loader(path("t2v"))
    rank = Rank(lora(plain), placement)
    with (
        rank.model.blocks[1].ffn.register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        rank.run()
    assert uploads.threads() == []
    rank.weights.set_patches(patches_of(styled := lora(plain, "style")))
    torch.testing.assert_close(rank.run(), in_stock(styled))


def test_the_next_model_is_its_file_until_its_node_has_run(path, monkeypatch):
    prompt = {
        "load": {"class_type": "UNETLoader", "inputs": {"unet_name": "t2v"}},
        "ours": {"class_type": "WanSPParallelize", "inputs": {"model": ["load", 0]}},
        "first": {"class_type": "KSampler", "inputs": {}},
        "second": {"class_type": "KSampler", "inputs": {"model": ["ours", 0], "latent_image": ["first", 0]}},
    }
    executing = iter(["first", "ours", *["first"] * 3])
    monkeypatch.setattr(
        comfy_server, "running", lambda: comfy_server.Running(prompt, ["second"], next(executing), "id", None)
    )
    monkeypatch.setattr(comfy_server, "is_lazy", lambda *_: False)
    monkeypatch.setattr(comfy_folders, "file_path", lambda _, name: path(name))
    assert next_model.find() == (None, path("t2v"))
    next_model.register(patcher := stock_loader(path("t2v")))
    assert next_model.find() == (patcher, None)
    own, other = (path(name).stat().st_size for name in ("deep", "t2v"))
    assert [next_model.share_of([path(name)]) for name in ("deep", "t2v")] == [own / (own + other), 1]


def test_merging_at_each_arrival_counts_against_offload(path, lora):
    plain, rates = stock_loader(path("t2v")), GroupRates(3e9, 12e9, 1e13, 1e13)
    works = [Rank(patcher).weights.footprint().work(tokens=1) for patcher in (plain, lora(plain))]
    assert [faster_streaming(work, 2, rates) for work in works] == ["offload", "shard"]


@pytest.mark.parametrize(("placement", "has_ram"), [("auto", True), ("offload", True), ("offload", False)])
def test_a_streamed_block_is_not_merged_again_if_the_host_has_room(
    path, lora, monkeypatch, placement, has_ram
):
    patcher, merged, merge = lora(stock_loader(path("t2v fp8"))), [], WeightPatches.merge
    rank, expected = Rank(patcher, placement), in_stock(patcher)
    limit(monkeypatch, rank.weights.footprint().sizes(1)["replicate"] - 1)
    monkeypatch.setattr("wan_sp.weights.placement.can_cache", lambda _: has_ram)
    monkeypatch.setattr(WeightPatches, "merge", lambda *args: merged.append(args) or merge(*args))
    for _ in range(3):
        merged.clear()
        torch.testing.assert_close(rank.run(), expected)
    assert (rank.weights.current, bool(merged)) == ("offload", not has_ram)


def test_large_loras_of_a_gguf_file_take_no_memory(path, lora, monkeypatch):
    patcher = lora(load_file(path("q8.gguf"), "default"), "distilled q8")
    small = Rank(patcher, "offload")
    small.run()
    size = patches_of(patcher).adapter_bytes(small.weights._encoded)
    monkeypatch.setattr("wan_sp.nodes.worker.weights.placement.MAX_RESIDENT_ADAPTER_BYTES", size - 1)
    large = Rank(patcher, "offload")
    torch.testing.assert_close(
        large.run(), in_stock(lora(stock_loader(path("q8 dequantized")), "distilled q8"))
    )
    assert small.weights.resident_bytes - large.weights.resident_bytes == size > 0


@pytest.mark.parametrize(("device", "has_ram"), [("cuda", True), ("cuda", False), ("cpu", True)])
def test_a_gpus_worker_keeps_the_file_mapped_for_the_next_lora(
    path, lora, monkeypatch, tmp_path, device, has_ram
):
    file = shutil.copy(path("t2v fp8"), tmp_path)
    rank = Rank(lora(stock_loader(file)))
    monkeypatch.setattr("wan_sp.weights.placement.can_cache", lambda _: has_ram)
    monkeypatch.setattr(
        "wan_sp.weights.placement.stays_mapped", lambda _, x: stays_mapped(torch.device(device), x)
    )
    rank.run()
    mapped = sum(x.rss for x in psutil.Process().memory_maps() if x.path == file)
    assert (mapped >= rank.weights.footprint().source) == (device == "cuda" and has_ram)
