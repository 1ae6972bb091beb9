"""The shipped toy, on prompts that it was never trained on, judged from its pixels."""

import numpy as np
import pytest
import shapes
import torch

from wan_sp import WanSPCausalPipeline, WanSPPipeline
from wan_sp.cli import demo
from wan_sp.pipelines.generate import as_pixels
from wan_sp.tools.tiny_models import TOY


def cases(seeds):
    """That many for each of the eight scenes."""
    scenes = [scene for scene in shapes.HELD_OUT for _ in range(seeds)]
    return [(scene, torch.Generator().manual_seed(1000 * seeds + n)) for n, scene in enumerate(scenes)]


def test_it_is_small():
    assert 1e6 < sum(file.stat().st_size for file in TOY.rglob("*.*")) < 5e6


def test_the_judge_tells_each_scene_and_takes_neither_noise_nor_a_still_shape():
    rng = np.random.default_rng(0)
    for scene in shapes.SCENES:
        video = shapes.film({0: scene}, 17, rng)
        assert shapes.judge(video) == (scene.colour, scene.direction)
        assert shapes.judge(video[[0] * 17]) is None
    assert shapes.judge(rng.integers(256, size=video.shape)) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("seeds", [1, 5])
def test_nine_clips_in_ten_have_the_right_colour_and_direction(seeds):
    pipe, right = WanSPPipeline.from_pretrained(TOY, devices="cpu"), []
    for scene, generator in cases(seeds):
        video = pipe(scene.caption, **demo._CLIP, generator=generator, output_type="pt").frames[0]
        right.append(shapes.judge(as_pixels(video)) == (scene.colour, scene.direction))
    print(sum(right), "of", len(right))
    assert np.mean(right) >= 0.9


@pytest.mark.filterwarnings("error:This checkpoint was not trained")
@pytest.mark.exhaustive
def test_tuned_block_by_block_it_follows_a_change_of_prompt(ranks):
    ranks(2)
    right, request = [], {**demo._CLIP, "num_frames": 21, "num_inference_steps": 10, "output_type": "pt"}
    with WanSPCausalPipeline.from_pretrained(TOY, transformer=TOY / "causal", devices="cpu,cpu") as pipe:
        for first, generator in cases(1):
            back = tuple(-x for x in shapes.DIRECTIONS[first.direction])
            then = next(
                x
                for x in shapes.HELD_OUT
                if x.shape == first.shape and shapes.DIRECTIONS[x.direction] == back
            )
            video = as_pixels(
                pipe({0: first.caption, 2: then.caption}, **request, generator=generator).frames[0]
            )
            seen = [shapes.judge(video[:13]), shapes.judge(video[13:])]
            right.append(seen == [(x.colour, x.direction) for x in (first, then)])
    print(sum(right), "of", len(right))
    assert np.mean(right) >= 0.9
