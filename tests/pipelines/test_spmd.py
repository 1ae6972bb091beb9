"""The pipelines where every rank runs the script, as under torchrun."""

import threading

import numpy as np
import pytest
import torch

import wan_sp
from support import models
from support.matrix import exhaustive
from support.models import assert_same, request
from wan_sp.pipelines.spmd import broadcast_result


def open_pipeline(kind, folder, **options):
    return models.our_class(kind).from_pretrained(folder, devices="cpu", **options)


def generate(mesh, kind, folder):
    with open_pipeline(kind, folder) as pipe:
        encoders = [x for x in (pipe.text_encoder, getattr(pipe, "image_encoder", None)) if x is not None]
        runs = []
        for encoder in encoders:
            encoder.register_forward_hook(lambda *_: runs.append(1))
        return pipe(**request(kind)).frames, len(runs)


@pytest.mark.parametrize(
    ("kind", "degree", "encodings"),
    [
        ("t2v", 4, 2),
        exhaustive("i2v", 2, 3),
        exhaustive("flf2v", 3, 3),
        exhaustive("a14b-i2v", 3, 2),
        exhaustive("5b-i2v", 4, 2),
        exhaustive("v2v", 2, 2),
        ("vace", 3, 2),
        exhaustive("animate", 4, 3),
    ],
)
def test_every_rank_gets_the_stock_video_and_one_encodes(ranks, folder, video, kind, degree, encodings):
    videos, runs = zip(*ranks(degree).run(generate, kind, folder(kind)), strict=True)
    for ours in videos:
        assert_same(ours, video(kind))
    assert runs == (encodings, *[0] * (degree - 1))


def noisy_steps(pipe, step, timestep, tensors):
    return {"latents": tensors["latents"] + 0.1 * torch.randn_like(tensors["latents"])}


def each_with_its_own_ideas(mesh, folder):
    rank = mesh.sp.rank
    with wan_sp.WanSPPipeline.from_pipe(models.stock_class("t2v").from_pretrained(folder)) as pipe:
        torch.manual_seed(rank)
        callback = noisy_steps if rank == 0 else None
        return pipe(**request(prompt=f"take {rank}", generator=None, callback_on_step_end=callback)).frames


def test_the_leaders_prompt_noise_and_callback_decide(ranks, folder, stock):
    pipe = stock()
    torch.manual_seed(0)
    expected = pipe(**request(prompt="take 0", generator=None, callback_on_step_end=noisy_steps)).frames
    for ours in ranks(3).run(each_with_its_own_ideas, folder()):
        assert_same(ours, expected)


def unusual_arguments():
    """Pictures, numpy's numbers, and objects of the script's own that stock ignores."""

    def callback(pipe, step, timestep, tensors):
        pipe._guidance_scale = np.float32(2)
        return {"latents": tensors["latents"] / 2, "a note": threading.Lock()}

    changes = {"guidance_scale": np.float64(3), "num_frames": 5}
    return request("flf2v", **changes, callback_on_step_end=callback)


def generate_unusually(mesh, folder):
    with open_pipeline("flf2v", folder) as pipe:
        return pipe(**unusual_arguments()).frames


@pytest.mark.exhaustive
def test_arguments_that_are_not_plain_data_give_the_stock_video(ranks, folder, stock):
    expected = stock("flf2v")(**unusual_arguments()).frames
    for ours in ranks(2).run(generate_unusually, folder("flf2v")):
        assert_same(ours, expected)


def pictures():
    plain = models.picture()
    clear = plain.convert("RGBA").quantize(5)
    keyed = plain.quantize(5)
    keyed.info["transparency"] = 2
    return [
        clear,
        keyed,
        *(plain.convert(mode) for mode in ("1", "L", "LA", "RGB", "RGBA", "CMYK", "I", "F")),
    ]


def share_pictures(mesh):
    return [(x.mode, np.asarray(x.convert("RGBA"))) for x in broadcast_result(pictures, mesh.sp)]


def test_pictures_of_every_mode_reach_the_other_ranks(ranks):
    for (mode, pixels), sent in zip(ranks(2).run(share_pictures)[1], pictures(), strict=True):
        assert mode == sent.mode
        assert np.array_equal(pixels, np.asarray(sent.convert("RGBA")))


def two_replicas(mesh, folder):
    with open_pipeline("t2v", folder, sp_degree=2) as pipe:
        return pipe(**request(prompt=f"take {mesh.sp.rank}", num_frames=1)).frames


def test_each_replica_makes_its_own_video(ranks, folder, video):
    for ours, leader in zip(ranks(4).run(two_replicas, folder()), (0, 0, 2, 2), strict=True):
        assert_same(ours, video(prompt=f"take {leader}", num_frames=1))


def disagree_and_go_on(mesh, folder):
    with open_pipeline("t2v", folder) as pipe:
        with pytest.raises(wan_sp.WanSPError, match="Rank 0 has num_frames=1 but rank 1 has 5"):
            pipe(**request(num_frames=1 + 4 * mesh.sp.rank))
        with pytest.raises(Exception, match="batch size"):  # The leader alone finds this out.
            pipe(**request(negative_prompt=["one", "too many"]))
        return pipe(**request()).frames


def test_a_mistake_is_an_error_on_every_rank(ranks, folder, video):
    for ours in ranks(2).run(disagree_and_go_on, folder()):
        assert_same(ours, video())
