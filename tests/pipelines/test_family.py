"""Video-to-video, VACE and Animate by every route, and with the weights' options."""

import inspect

import pytest
import torch
from diffusers import DiffusionPipeline
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

import wan_sp
from support import models
from support.matrix import exhaustive
from support.models import assert_same, request
from testbed import files

KINDS = ("v2v", "vace", "animate")
TWO = {"sp_degree": 2, "devices": "cpu"}


@pytest.mark.parametrize("kind", KINDS)
def test_custom_pipeline_and_saving_as_stock(ranks, folder, stock, video, tmp_path, kind):
    ranks(2)
    route = {"custom_pipeline": wan_sp.custom_pipeline(kind), "trust_remote_code": True}
    with DiffusionPipeline.from_pretrained(folder(kind), **route, **TWO) as pipe:
        assert models.weights_in(pipe.transformer) == 0
        assert_same(pipe(**request(kind)).frames, video(kind))
        pipe.save_pretrained(tmp_path)
    saved = DiffusionPipeline.from_pretrained(tmp_path)
    assert type(saved) is models.stock_class(kind)
    torch.testing.assert_close(saved.transformer.state_dict(), stock(kind).transformer.state_dict())


def test_video_to_video_takes_a_text_to_video_model_and_can_share_its_workers(load, folder, video):
    with wan_sp.WanSPVideoToVideoPipeline.from_pipe(first := load()) as pipe:
        assert pipe.transformer is first.transformer
        assert_same(pipe(**request("v2v")).frames, video("v2v"))
    with wan_sp.WanSPVideoToVideoPipeline.from_pretrained(folder(), **TWO) as pipe:
        assert_same(pipe(**request("v2v")).frames, video("v2v"))


@pytest.mark.exhaustive
def test_vace_with_two_experts(load, stock):
    second = {"transformer_2": models.transformer("vace", seed=1), "boundary_ratio": 0.875}
    assert_same(
        load("vace", **second)(**request("vace")).frames, stock("vace", **second)(**request("vace")).frames
    )


@pytest.mark.parametrize(
    ("form", "placement"),
    [("fp32", "replicate"), exhaustive("scaled fp8", "shard"), exhaustive("gguf", "offload")],
)
@torch.no_grad()
def test_a_vace_file_with_a_lora(load, tmp_path, form, placement):
    stock = models.transformer("vace", num_attention_heads=2, attention_head_dim=128)
    file = files.write_transformer(
        tmp_path / f"vace.{'gguf' if form == 'gguf' else 'safetensors'}", stock, form
    )
    pipe = load("vace", 3, transformer=file, weight_placement=placement)
    inputs = models.transformer_inputs("vace", 1, 3, 6, 10)
    assert_same(pipe.transformer(**inputs).sample, stock(**inputs).sample)
    lora, added = files.distillation_lora(stock)
    pipe.load_lora_weights(lora)
    assert_same(pipe.transformer(**inputs).sample, files.changed(stock, (1, added))(**inputs).sample)


def test_those_files_have_the_names_that_diffusers_expects_of_real_ones():
    state = models.transformer("vace").state_dict()
    theirs = {files.original(name): x for name, x in state.items()}
    assert "vace_blocks.0.after_proj.weight" in theirs
    torch.testing.assert_close(single_file_utils.convert_wan_transformer_to_diffusers(theirs), state)


def test_an_animate_file_streams_its_blocks_or_is_refused_for_its_names(load, video, tmp_path):
    state, file = models.transformer("animate").state_dict(), tmp_path / "animate.safetensors"
    save_file(state, file)
    pipe = load("animate", transformer=file, weight_placement="shard")
    assert_same(pipe(**request("animate")).frames, video("animate"))
    save_file(
        {x.replace("face_adapter", "face_adapter.fuser_blocks"): state[x] for x in state}, tmp_path / "b"
    )
    with pytest.raises(wan_sp.WanSPError, match="Animate under its original names"):
        load("animate", transformer=tmp_path / "b")


@pytest.mark.parametrize(("pipeline", "model"), [("t2v", "vace"), ("vace", "t2v"), ("i2v", "animate")])
def test_a_model_of_another_kind_is_refused(folder, load, pipeline, model):
    with pytest.raises(wan_sp.WanSPError, match="use the pipeline that suits it"):
        models.our_class(pipeline).from_pretrained(folder(model), **TWO)
    with pytest.raises(wan_sp.WanSPError, match="use the pipeline that suits it"):
        load(pipeline).transformer = models.transformer(model)


def test_conditions_that_do_not_fit_never_reach_the_workers(ranks, load):
    model, inputs = load("animate").transformer, models.transformer_inputs("animate", 1, 3, 6, 10)
    pids = ranks(2).pool.pids
    for name, wrong in (
        ("face_pixel_values", inputs["face_pixel_values"][:, :, :1]),
        ("pose_hidden_states", None),
    ):
        with pytest.raises(wan_sp.WanSPError, match=f"{name} must have the shape"):
            model(**inputs | {name: wrong})
    assert ranks(2).pool.pids == pids


@pytest.mark.parametrize("kind", ["t2v", "vace", "animate"])
def test_what_a_proxy_gives_for_a_stock_property_is_true_or_refused(load, stock, kind):
    ours, theirs = load(kind), stock(kind)
    for part in ("transformer", "vae"):
        model = getattr(theirs, part)
        for name, _ in inspect.getmembers(type(model), lambda x: isinstance(x, property)):
            if name == "attn_processors":
                with pytest.raises(wan_sp.WanSPError, match=name):
                    getattr(getattr(ours, part), name)
            elif name != "config":
                assert getattr(getattr(ours, part), name) == getattr(model, name), name
