"""The ways in and out: folders, objects, other pipelines, `custom_pipeline`, saving and closing."""

import gc
import json
import shutil
import weakref

import pytest
import torch
from diffusers import DiffusionPipeline, WanPipeline

import wan_sp
from support import models
from support.matrix import exhaustive
from support.models import assert_same, request, weights_in
from support.processes import children
from support.ranks import job
from testbed.waiting import eventually
from wan_sp import WanSPError, WanSPImageToVideoPipeline, WanSPPipeline
from wan_sp.models import source

TWO = {"sp_degree": 2, "devices": "cpu"}


def objects(worker):
    return len(worker.objects)


def count_remote_objects(ranks):
    return ranks(2).pool.submit(*job(objects)).result()[0]


def test_the_caller_never_reads_the_large_models(load, monkeypatch):
    read, build = [], source.build
    monkeypatch.setattr(source, "build", lambda *args: read.append(args) or build(*args))
    monkeypatch.delattr("diffusers.ModelMixin.from_pretrained")
    pipe = load("a14b")
    assert read == []
    assert [weights_in(model) for model in (pipe.transformer, pipe.transformer_2, pipe.vae)] == [0] * 3
    load("a14b", degree=1)
    assert len(read) == 3


def test_a_vae_passed_as_an_object_is_used_and_not_kept(load, stock):
    vae = models.vae(base_dim=6)
    expected = stock(vae=vae)(**request()).frames
    pipe, alive = load(vae=vae), weakref.ref(vae)
    del vae
    gc.collect()
    assert alive() is None
    assert_same(pipe(**request()).frames, expected)


def test_a_model_that_is_assigned_later_goes_to_the_workers(load, stock):
    pipes = load(), stock()
    for pipe in pipes:
        pipe.transformer = models.transformer(seed=5)
    assert weights_in(pipes[0].transformer) == 0
    assert_same(*(pipe(**request()).frames for pipe in pipes))


@pytest.mark.parametrize("kind", ["a14b", exhaustive("i2v")])
def test_from_pipe_leaves_the_stock_pipeline_as_it_was(ranks, stock, video, kind):
    ranks(2)
    original = stock(kind)
    ours = WanSPImageToVideoPipeline if kind == "i2v" else WanSPPipeline
    with ours.from_pipe(original, **TWO) as pipe:
        assert weights_in(pipe.transformer) == 0
        assert_same(pipe(**request(kind)).frames, video(kind))
    assert_same(original(**request(kind)).frames, video(kind))


def test_from_pipe_keeps_the_dtypes(ranks, stock):
    ranks(2)
    original = stock(torch_dtype={"default": torch.bfloat16, "vae": torch.float32})
    with WanSPPipeline.from_pipe(original, **TWO) as pipe:
        for name in ("text_encoder", "transformer"):
            assert pipe.components[name].dtype == original.components[name].dtype == torch.bfloat16
        assert pipe.vae.dtype == torch.float32


def test_from_pipe_shares_the_models_that_are_in_workers(ranks, load, video):
    first = load("5b")
    before = count_remote_objects(ranks)
    with WanSPImageToVideoPipeline.from_pipe(first) as second:
        assert count_remote_objects(ranks) == before
        first.close()
        assert_same(second(**request("5b-i2v")).frames, video("5b-i2v"))
    assert count_remote_objects(ranks) == before - 2


@pytest.mark.parametrize("kind", ["t2v", "i2v"])
def test_custom_pipeline(ranks, folder, video, kind):
    ranks(2)
    route = {"custom_pipeline": wan_sp.custom_pipeline(kind), "trust_remote_code": True}
    with DiffusionPipeline.from_pretrained(folder(kind), **route, **TWO) as pipe:
        assert weights_in(pipe.transformer) == 0
        assert_same(pipe(**request(kind)).frames, video(kind))
    with pytest.raises(WanSPError, match="did you mean 'sp_degree'"):
        DiffusionPipeline.from_pretrained(folder(kind), **route, sp_degre=2)


@pytest.mark.parametrize("degree", [1, 2])
def test_what_is_saved_opens_in_stock_diffusers(load, video, tmp_path, degree):
    load("a14b", degree, vae_split="rows").save_pretrained(tmp_path)
    reopened = DiffusionPipeline.from_pretrained(tmp_path)
    assert type(reopened) is WanPipeline
    assert_same(reopened(**request("a14b")).frames, video("a14b"), 0)


def test_each_model_may_have_its_own_dtype(load):
    pipe = load(torch_dtype={"default": torch.bfloat16, "vae": torch.float32})
    assert [x.dtype for x in (pipe.text_encoder, pipe.transformer, pipe.vae)] == [torch.bfloat16] * 2 + [
        torch.float32
    ]


def test_a_pipeline_that_is_dropped_frees_the_workers_memory(ranks, folder):
    before = count_remote_objects(ranks)
    pipe = WanSPPipeline.from_pretrained(folder(), **TWO)
    assert count_remote_objects(ranks) == before + 2
    del pipe
    gc.collect()
    assert eventually(lambda: count_remote_objects(ranks) == before)


@pytest.mark.parametrize("degree", [1, 2])
def test_a_closed_pipeline_says_so(load, degree):
    with load(degree=degree) as pipe:
        pass
    with pytest.raises(WanSPError, match="was closed"):
        pipe(**request())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sp_degre": 5}, "'sp_degre' is not known; did you mean 'sp_degree'"),
        ({"sp_degree": 0}, "sp_degree=0 is not valid"),
        ({"sp_degree": "5"}, "sp_degree='5' is not valid"),
        ({"sp_degree": 5, "devices": "tpu"}, "'tpu' is not known; use 'cpu'"),
        ({"sp_degree": 5, "devices": "cpu,cpu"}, "5 ranks but devices names 2"),
        ({"sp_degree": 99, "devices": "cuda"}, "PyTorch sees"),
        ({"sp_degree": 5, "vae_split": "tiles"}, "vae_split='tiles' is not known; use one of"),
        ({"sp_degree": 5, "vae_split": "halo", "vae_halo_latents": -1}, "vae_halo_latents=-1 is not valid"),
        ({"sp_degree": 5, "vae_halo_latents": 3}, "has no effect"),
        ({"sp_degree": 5, "devices": "cpu", "device_map": "balanced"}, "use the devices option"),
        ({"sp_degree": 5, "devices": "cpu", "torch_dtype": "bf16"}, "not a torch dtype"),
    ],
    ids=str,
)
def test_a_bad_option_is_named_before_any_worker_starts(folder, options, message):
    before = children()
    with pytest.raises(WanSPError, match=message):
        WanSPPipeline.from_pretrained(folder(), **options)
    assert children() == before


def another_architecture(copy):
    index = json.loads((copy / "model_index.json").read_text())
    index |= {"_class_name": "FluxPipeline", "transformer": ["diffusers", "FluxTransformer2DModel"]}
    (copy / "model_index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "neither a folder nor a hub id"),
        (lambda copy: (copy / "model_index.json").unlink(), "has no model_index.json"),
        (lambda copy: (copy / "model_index.json").write_text("{"), "cannot be read"),
        (another_architecture, "holds a FluxPipeline, not Wan"),
        (lambda copy: next(copy.glob("vae/*.safetensors")).unlink(), "lacks its vae"),
    ],
)
def test_a_folder_that_is_not_wan_is_named_before_any_worker_starts(folder, tmp_path, damage, message):
    damage(copy := shutil.copytree(folder(), tmp_path / "model"))
    before = children()
    with pytest.raises(WanSPError, match=message):
        WanSPPipeline.from_pretrained(copy, sp_degree=5, devices="cpu")
    assert children() == before


def test_weights_that_do_not_load_leave_nothing_in_the_workers(ranks, folder, tmp_path):
    copy = shutil.copytree(folder(), tmp_path / "model")
    weights = next(copy.glob("transformer/*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-100])
    before, pids = count_remote_objects(ranks), ranks(2).pool.pids
    with pytest.raises(WanSPError, match="diffusion_pytorch_model"):
        WanSPPipeline.from_pretrained(copy, **TWO)
    assert (count_remote_objects(ranks), ranks(2).pool.pids) == (before, pids)


def test_a_bad_request_leaves_the_workers_running(ranks, load, video):
    pipe, pids = load(), ranks(2).pool.pids
    with pytest.raises(WanSPError, match="did you mean 'num_frames'"):
        pipe(**request(num_frame=5))
    with pytest.raises(WanSPError, match="text- or image-to-video"):
        pipe.transformer(**models.transformer_inputs("i2v", 1, 1, 2, 2))
    assert_same(pipe(**request()).frames, video())
    assert ranks(2).pool.pids == pids
