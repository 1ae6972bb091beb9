"""Files that stock or ComfyUI opens although they are not as a library would write them."""

import json
import shutil
import warnings
import zipfile

import gguf
import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import models
from support.matrix import matrix
from support.models import assert_same
from testbed import files
from wan_sp import WanSPPipeline
from wan_sp.models.loading.checkpoint import read_model
from wan_sp.models.source import Source, find_sources
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.weights import PLACEMENTS
from wan_sp.weights.files import open_weights


def read(path, model_cls=WanTransformer3DModel):
    checkpoint = read_model(model_cls, path)
    return {name: checkpoint.dense(name, torch.float32) for name in checkpoint.tensors}


def assert_holds(path, model):
    torch.testing.assert_close(read(path, type(model)), model.state_dict(), rtol=0, atol=0)


def unused_warnings(caught):
    return [str(each.message) for each in caught if "no use for" in str(each.message)]


# Unused tensors.


@pytest.mark.parametrize(("form", "degree"), [("fp32", 1), ("comfy fp8", 2)])
def test_unused_tensors_get_one_warning(single_file, load_only, forward, tmp_path, form, degree):
    path, stock = single_file(form)
    prefix = "model.diffusion_model." if form == "comfy fp8" else ""
    gates = {f"{prefix}blocks.{n}.to_gate_compress.weight": torch.ones(256, 256) for n in range(3)}
    save_file(load_file(path) | gates | {"model_sampling.sigmas": torch.ones(1000)}, tmp_path / "wan")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(forward(load_only(tmp_path / "wan", degree).transformer), forward(stock))
    (message,) = unused_warnings(caught)
    assert "4 of the tensors" in message
    assert f"'{prefix}blocks.0.to_gate_compress.weight'" in message


@pytest.mark.parametrize("form", ["fp32", "comfy fp8"])
def test_a_lora_that_is_left_over_from_a_merge_is_ignored(single_file, tmp_path, form):
    path, stock = single_file(form)
    prefix = "model.diffusion_model." if form == "comfy fp8" else ""
    leftovers = [
        *(f"blocks.0.self_attn.q.{x}" for x in ("lora_A.weight", "lora_B.weight", "dora_scale")),
        *(f"blocks.1.ffn.0.{x}" for x in ("lora_down.weight", "lora_up.weight", "alpha", "diff_b")),
        *(f"head.head.lora_{x}.default.weight" for x in "AB"),
    ]
    save_file(load_file(path) | {prefix + key: torch.ones(4, 4) for key in leftovers}, tmp_path / "wan")
    torch.testing.assert_close(read(tmp_path / "wan"), stock.state_dict())
    assert len(read_model(WanTransformer3DModel, tmp_path / "wan").unused) == len(leftovers)


def test_a_folder_with_a_leftover_lora_runs_as_in_stock(folder, load_only, forward, tmp_path):
    file = shutil.copytree(folder() / "transformer", tmp_path / "wan") / "diffusion_pytorch_model.safetensors"
    shapes = {"lora_A": (4, 48), "lora_B": (48, 4)}
    pair = {f"blocks.0.attn1.to_q.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    save_file(load_file(folder() / "transformer" / file.name) | pair, file, {"format": "pt"})
    with pytest.warns(UserWarning, match="no use for 2 of"):
        ours = load_only(file.parent, 1).transformer
    assert_same(forward(ours), forward(WanTransformer3DModel.from_pretrained(file.parent)))


def warnings_of_a_rank(mesh, folder):
    """Return how many warnings a rank gives as a worker of a pool, and as a script under torchrun."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Source(WanTransformer3DModel, folder / "transformer").load(mesh.device)
        as_worker = len(unused_warnings(caught))
        index = json.loads((folder / "model_index.json").read_text())
        find_sources(folder, index, {}, {"transformer": WanTransformer3DModel})
    return as_worker, len(unused_warnings(caught))


def test_a_folder_with_unused_tensors_gives_the_stock_video_and_only_rank_0_warns(
    folder, ranks, video, tmp_path
):
    shutil.copytree(folder(), tmp_path, dirs_exist_ok=True)
    extras = {"transformer": "blocks.0.to_gate_compress.weight", "vae": "loss.logvar"}
    for part, key in extras.items():
        name = f"{part}/diffusion_pytorch_model.safetensors"
        save_file(load_file(folder() / name) | {key: torch.ones(48, 48)}, tmp_path / name)
    assert ranks(2).run(warnings_of_a_rank, tmp_path) == [(0, 1), (0, 0)]
    with pytest.warns(UserWarning, match="no use for 1 of") as caught:
        pipe = WanSPPipeline.from_pretrained(tmp_path, sp_degree=1, devices="cpu")
    assert len(unused_warnings(caught)) == len(extras)
    with pipe:
        assert_same(pipe(**models.request()).frames, video())


@pytest.mark.parametrize(
    ("extra", "is_reported"),
    [
        ({"model.diffusion_model.rope.freqs": torch.ones(4)}, True),
        ({"model.diffusion_model.blocks.0.cross_attn.k_img.weight": torch.ones(256, 256)}, True),
        ({"text_encoders.t5.layer.weight": torch.ones(2, 2, dtype=torch.int32)}, True),
        ({"seed": torch.ones(1, dtype=torch.uint64)}, True),
        ({"model.diffusion_model.blocks.0.attn2.norm_added_q.weight": torch.ones(256)}, False),
        ({}, False),
    ],
)
def test_other_tensors_that_change_nothing(single_file, tmp_path, extra, is_reported):
    path, stock = single_file("fp16")
    save_file(load_file(path) | extra, tmp_path / "wan")
    assert_holds(tmp_path / "wan", stock)
    assert read_model(WanTransformer3DModel, tmp_path / "wan").unused == (tuple(extra) if is_reported else ())


# Where the data lies.


def test_bytes_after_and_between_the_tensors_are_ignored(single_file, tmp_path):
    path, stock = single_file("bf16")
    assert_holds(files.rewrite_header(path, tmp_path / "tail", tail=b"\xff" * 64), stock)
    save_file(load_file(path) | {"blocks.1.gap": torch.ones(9).bfloat16()}, tmp_path / "more")
    files.rewrite_header(
        tmp_path / "more", tmp_path / "gap", lambda x: {k: x[k] for k in x if "gap" not in k}
    )
    assert_holds(tmp_path / "gap", stock)


@pytest.mark.parametrize("shift", [1, 2, 4, 7])
def test_unaligned_tensors_stay_in_the_file_and_give_the_right_values(tmp_path, shift):
    dtypes = (torch.float64, torch.float32, torch.float16, torch.bfloat16, files.FP8, torch.int64)
    tensors = {str(dtype): (9 * models.randn(67, 131)).to(dtype) for dtype in dtypes}
    save_file(tensors, tmp_path / "aligned")
    stored = open_weights(files.rewrite_header(tmp_path / "aligned", tmp_path / "shifted", shift=shift))
    start = min(x.data_ptr() for x in stored.tensors.values())
    assert start % 8 == shift
    for key, x in tensors.items():
        assert start <= stored.tensors[key].data_ptr() < start + len(stored.maps[0])
        assert torch.equal(stored.tensors[key].clone().view(torch.uint8), x.view(torch.uint8))
        for dtype in dtypes[:5]:
            assert torch.equal(stored.tensors[key].to(dtype).double(), x.to(dtype).double())


class Allocations(TorchDispatchMode):
    """Counts the bytes of host memory that operators return and were not given."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(values):
            tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_cpu)
            return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}

        given, result = storages((args, kwargs)), func(*args, **(kwargs or {}))
        self.total += sum(size for address, size in storages(result).items() if address not in given)
        return result


@torch.no_grad()
def bytes_to_load(mesh, path, placement):
    with Allocations() as allocations:
        model = Source(WanTransformer3DModel, path).load(mesh.device)
        placement_of(model).join(mesh.sp, DeviceMemory(mesh.device), placement)
        placement_of(model).preload()
    assert placement_of(model).current == placement
    return allocations.total


@matrix(form=["fp32", "bf16", "comfy fp8"], placement=PLACEMENTS)
def test_an_unaligned_file_gives_the_same_result_in_no_more_memory(
    single_file, load_only, ranks, forward, tmp_path, form, placement
):
    path, stock = single_file(form)
    shifted = files.rewrite_header(path, tmp_path / "shifted", shift=1)
    assert_same(forward(load_only(shifted, weight_placement=placement).transformer), forward(stock))
    aligned, unaligned = (ranks(2).run(bytes_to_load, each, placement) for each in (path, shifted))
    assert min(aligned) > 0
    assert unaligned == aligned


# GGUF and torch files.


@pytest.mark.parametrize("placement", ["replicate", "shard"])
def test_a_gguf_file_of_reshaped_tensors(load_only, forward, tmp_path, placement):
    """Rows of 48 values are no whole blocks, so ComfyUI-GGUF's converter would store rows of 256."""
    stock, kind, writer = (
        models.transformer(),
        gguf.GGMLQuantizationType.Q8_0,
        gguf.GGUFWriter(tmp_path / "a", "wan"),
    )
    writer.add_array("words", ["a", "bc"])
    writer.add_custom_alignment(64)
    for name, x in stock.state_dict().items():
        key, data = files.original(name), x.numpy()
        if x.numel() % 256 == 0:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", tuple(x.shape))
            data = data.reshape(-1, 256)
        if data.shape[-1] == 256 and "ffn" not in name:
            data = gguf.quants.quantize(data, kind)
            x.copy_(torch.from_numpy(gguf.quants.dequantize(data, kind)).half().view(x.shape))
        writer.add_tensor(key, data, raw_dtype=kind if data.itemsize == 1 else None)
    path = files.finish_gguf(writer, tmp_path / "a")
    assert open_weights(path).ggml_types.keys() >= {"patch_embedding.weight", "blocks.0.self_attn.q.weight"}
    assert_same(forward(load_only(path, weight_placement=placement).transformer), forward(stock))


@pytest.mark.parametrize(
    "wrap",
    [lambda x: {"state_dict": x, "epoch": 3}, lambda x: {"module": x}, lambda x: x | {"step": 3}],
    ids=["state_dict", "one key", "beside a number"],
)
def test_a_state_dict_among_other_things_in_a_torch_file(tmp_path, wrap):
    torch.save(wrap(files.original_vae(vae := models.vae())), tmp_path / "vae.pt")
    assert_holds(tmp_path / "vae.pt", vae)


def test_a_torch_file_from_before_zip_is_read_where_torch_can_do_so_safely(tmp_path):
    torch.save((vae := models.vae()).state_dict(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    if torch.__version__ < "2.16.dev0":
        assert_holds(tmp_path / "old.pt", vae)
    else:
        with pytest.raises(InputError, match=r"format from before 1\.6.*PyTorch 2\.15 or earlier"):
            open_weights(tmp_path / "old.pt")


def test_a_compressed_torch_file(tmp_path):
    state = (vae := models.vae()).state_dict()
    torch.save(state, tmp_path / "new.pt")
    with (
        zipfile.ZipFile(tmp_path / "new.pt") as plain,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert_holds(tmp_path / "packed.pt", vae)


def test_a_colon_in_a_files_own_name_is_no_key(tmp_path):
    (tmp_path / "vae").touch()
    save_file((vae := models.vae()).state_dict(), tmp_path / "vae:2")
    assert read(tmp_path / "vae:2", AutoencoderKLWan).keys() == vae.state_dict().keys()
