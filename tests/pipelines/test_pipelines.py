"""The pipelines in a plain process, against stock diffusers on the same folder."""

import inspect

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from support import models
from support.matrix import exhaustive, matrix
from support.models import assert_same, distance, request
from support.ranks import DEGREES
from wan_sp.remote.async_tensor import PendingTensor


@matrix(kind=models.TRANSFORMERS, degree=DEGREES)
def test_the_video_is_the_stock_one(load, video, kind, degree):
    assert_same(load(kind, degree)(**request(kind)).frames, video(kind))


@pytest.mark.parametrize(
    ("kind", "degree", "changes"),
    [
        pytest.param("t2v", 3, {"prompt": ["a heron", "two otters"]}, id="two prompts"),
        exhaustive("a14b-i2v", 2, {"num_videos_per_prompt": 2}, id="two videos"),
        pytest.param("t2v", 4, {"num_frames": 1}, id="a single frame"),
        exhaustive("5b-i2v", 8, {"height": 32, "width": 64, "num_frames": 5}, id="4 tokens on 8"),
        exhaustive("t2v", 2, {"guidance_scale": 1.0, "num_frames": 8}, id="unguided, and 8 frames"),
        exhaustive("vace", 3, {"video": models.clip(9, size=(48, 32))}, id="a control of another size"),
        exhaustive("vace", 2, {"video": None, "mask": None, "reference_images": None}, id="no control"),
        pytest.param(
            "vace", 4, {"conditioning_scale": torch.tensor([0.0, 2.0])}, id="a scale for each layer"
        ),
        exhaustive(
            "animate",
            3,
            {"mode": "replace", "background_video": models.clip(9, 3), "mask_video": models.masks(9)},
            id="replace",
        ),
    ],
)
def test_any_request_gives_the_stock_video(load, video, kind, degree, changes):
    assert_same(load(kind, degree)(**request(kind, **changes)).frames, video(kind, **changes))


@pytest.mark.parametrize("kind", [exhaustive("t2v"), "5b-i2v"])
def test_bf16_is_as_near_to_fp32_as_stock(load, stock, video, kind):
    theirs = stock(kind, torch_dtype=torch.bfloat16)(**request(kind)).frames
    ours = load(kind, 3, torch_dtype=torch.bfloat16)(**request(kind)).frames
    assert ours.dtype == theirs.dtype
    assert distance(ours, video(kind)) <= 2 * distance(theirs, video(kind))


@pytest.mark.parametrize("kind", ["t2v", "i2v", "v2v", "vace", "animate"])
def test_the_signature_is_the_stock_one(kind):
    ours = models.our_class(kind)
    assert inspect.signature(ours.__call__) == inspect.signature(ours.stock.__call__)
    assert issubclass(ours, ours.stock)


def test_the_output_types_are_the_stock_ones(load, stock):
    ours, theirs = load(), stock()
    for output_type, tolerance in (("np", 1e-4), ("latent", 1e-4), ("pil", 1)):
        (result,), (expected,) = (
            pipe(**request(output_type=output_type, return_dict=False)) for pipe in (ours, theirs)
        )
        assert (type(result), type(result[0][0])) == (type(expected), type(expected[0][0]))
        assert_same(np.asarray(result, float), np.asarray(expected, float), tolerance)


def test_generators_are_used_as_in_stock(load, stock):
    def two_calls(pipe):
        generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
        first = pipe(**request(prompt=["a", "b"], generator=generators)).frames
        torch.manual_seed(3)
        second = pipe(**request(generator=None)).frames
        return first, second, torch.rand(1), torch.rand(1, generator=generators[1])

    for ours, theirs in zip(two_calls(load()), two_calls(stock()), strict=True):
        assert_same(ours, theirs)


def test_callbacks_see_change_and_stop_the_steps(load, stock):
    def steered(pipe):
        seen = []

        def callback(pipe, step, timestep, tensors):
            seen.append(tensors["latents"])
            pipe._interrupt = step == 1  # Before the third.
            return {"latents": tensors["latents"] * 0.9, "prompt_embeds": tensors["prompt_embeds"] + 1}

        names = ["latents", "prompt_embeds"]
        frames = pipe(
            **request(
                num_inference_steps=3, callback_on_step_end=callback, callback_on_step_end_tensor_inputs=names
            )
        ).frames
        assert [type(latents) for latents in seen] == [torch.Tensor] * 2
        return frames, *seen

    for ours, theirs in zip(steered(load()), steered(stock()), strict=True):
        assert_same(ours, theirs)


def test_a_callback_that_raises_leaves_the_pipeline_usable(load, video):
    pipe = load()
    with pytest.raises(ZeroDivisionError):
        pipe(**request(callback_on_step_end=lambda *_: 1 / 0))
    assert_same(pipe(**request()).frames, video())


def test_another_scheduler_works(load, stock):
    pipes = load(), stock()
    for pipe in pipes:
        pipe.scheduler = FlowMatchEulerDiscreteScheduler(shift=5.0)
    assert_same(*(pipe(**request()).frames for pipe in pipes))


def test_both_guidance_passes_are_sent_before_either_is_awaited(load, monkeypatch):
    pipe, events, resolve = load(), [], PendingTensor.resolve
    pipe.transformer.register_forward_hook(lambda *_: events.append("sent"))
    monkeypatch.setattr(PendingTensor, "resolve", lambda self: events.append("awaited") or resolve(self))
    pipe(**request(num_inference_steps=1))
    assert events[:3] == ["sent", "sent", "awaited"]
