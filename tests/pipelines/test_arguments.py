"""A call that asks for nothing gets our own error, and an odd one that stock runs still runs."""

import warnings

import numpy as np
import pytest
import torch

from support import models
from support.models import assert_same, request
from wan_sp import WanSPCausalPipeline
from wan_sp.sp_backend.errors import InputError
from wan_sp.tools import tiny_models

SHARED = {
    "height": [0, -16, None, "48", 48.5, float("nan"), float("inf")],
    "width": [0, -16, None],
    "num_inference_steps": [0, -1, 2.0, 2.5, "2"],
    "max_sequence_length": [0, -1, None, 512.0],
    "guidance_scale": ["5"],
    "prompt": [[], [None], ["a heron", 7]],
}
STOCK = SHARED | {"num_videos_per_prompt": [0, -1, 1.5], "guidance_scale": ["5", None]}
FRAMES = {"num_frames": [0, -3, 9.0, None]}
BAD = {
    "t2v": STOCK | FRAMES,
    "5b": {"height": [16]},  # Stock rounds it down to 0.
    "i2v": STOCK | FRAMES | {"width": [0, 80.0]},
    "v2v": STOCK | {"video": [[]], "strength": [0, 0.1, -1, None], "timesteps": [[]]},
    "vace": STOCK | FRAMES | {"video": [[]], "mask": [[]]},
    "animate": STOCK
    | {"segment_frame_length": [0, 1, 3, 5.0], "pose_video": [[], models.clip(1)], "face_video": [[]]},
}


def assert_refused(pipe, kind, bad):
    for name, values in bad.items():
        for value in values:
            with pytest.raises(InputError, match=name):
                pipe(**request(kind, **{name: value}))


@pytest.mark.parametrize(("kind", "degree"), [*((kind, 1) for kind in BAD), ("t2v", 2)])
def test_a_bad_argument_is_named_and_the_next_call_is_right(load, video, kind, degree):
    assert_refused(pipe := load(kind, degree), kind, BAD[kind])
    assert_same(pipe(**request(kind)).frames, video(kind))


def test_a_stream_names_a_bad_argument(folder):
    assert_refused(WanSPCausalPipeline.from_pretrained(folder()), "t2v", SHARED | FRAMES)


def on_every_rank(mesh, folder):
    with models.our_class("t2v").from_pretrained(folder, devices="cpu") as pipe:
        assert_refused(pipe, "t2v", {"height": [0], "prompt": [[]], "num_inference_steps": [0]})
        return pipe(**request()).frames


def test_ranks_that_each_run_the_script_all_refuse_and_go_on(ranks, folder, video):
    for ours in ranks(2).run(on_every_rank, folder()):
        assert_same(ours, video())


def test_empty_embeddings_are_named(load):
    with pytest.raises(InputError, match="prompt_embeds is empty"):
        load(degree=1)(**request(prompt=None, prompt_embeds=torch.zeros(0, 7, tiny_models.TEXT_WIDTH)))


EMBEDDED = {"prompt": None, "prompt_embeds": models.randn(1, 7, tiny_models.TEXT_WIDTH), "guidance_scale": 1}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("t2v", {"height": 48.0, "width": np.int64(80), "num_frames": torch.tensor(9)}),
        ("t2v", {"prompt": "", "negative_prompt": [], "num_frames": 2}),
        ("t2v", {**EMBEDDED, "max_sequence_length": None}),
        ("t2v", {"latents": models.randn(1, 16, 1, 4, 4), "height": 0, "num_frames": 0}),
        ("v2v", {"num_videos_per_prompt": None, "strength": 2}),
        ("vace", {"height": 48.0}),
        ("animate", {"segment_frame_length": 4}),
    ],
    ids=lambda x: x if isinstance(x, str) else " ".join(x),
)
def test_what_stock_runs_is_not_refused(load, video, kind, changes):
    assert_same(load(kind, 1)(**request(kind, **changes)).frames, video(kind, **changes))


@pytest.mark.parametrize("keyword", ["dtype", "torch_dtype"])
def test_either_name_of_the_dtype_reaches_every_model_without_a_warning(load, keyword):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*dtype.* deprecated")
        pipe = load(degree=1, **{keyword: torch.bfloat16})
    assert {x.dtype for x in (pipe.text_encoder, pipe.transformer, pipe.vae)} == {torch.bfloat16}
