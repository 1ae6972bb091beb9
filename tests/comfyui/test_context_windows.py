"""ComfyUI cuts the video into windows, and each is a forward on all the ranks."""

import itertools

import pytest

from support.matrix import exhaustive
from testbed.comfyui.graphs import (
    EASY,
    ROUTES,
    assert_differ,
    conditioned,
    controlled,
    latent,
    picture,
    sample,
    t2v,
    text,
    vision,
    windowed,
)
from testbed.comfyui.server import Node

LENGTH = 25  # Seven latent frames.


def general(model, **inputs):
    usual = {"context_length": 4, "context_overlap": 1, "context_schedule": "standard_static", "dim": 2}
    usual |= {"context_stride": 1, "closed_loop": False, "fuse_method": "relative", "freenoise": False}
    usual |= {"cond_retain_index_list": "", "latent_retain_index_list": ""}
    usual |= {"split_conds_to_windows": False, "causal_window_fix": True}
    return Node("ContextWindowsManual", model=model, **usual | inputs)


def long(loaders, change, **inputs):
    return t2v(loaders, change, latent_image=latent(7), **inputs)


def two_prompts(loaders, change):
    return long(
        loaders, change, positive=Node("ConditioningCombine", conditioning_1=text(1), conditioning_2=text(3))
    )


def cached(loaders, change):
    return long(loaders, lambda model: change(Node("EasyCache", model=model, **EASY)))


def i2v(loaders, change):
    inputs = {"start_image": picture(), "clip_vision_output": vision(1), "length": LENGTH}
    return sample(change(loaders.model("i2v")), **conditioned("WanImageToVideo", loaders.vae(), **inputs))


def five_b(loaders, change):
    size = {"width": 160, "height": 96, "length": LENGTH, "batch_size": 1}
    start = Node("Wan22ImageToVideoLatent", vae=loaders.vae("wan2.2_vae"), **size, start_image=picture())
    return sample(change(loaders.model("5b")), latent_image=start)


def vace(loaders, change):
    controls = ({"control_video": picture(seed, LENGTH), "strength": 1 / seed} for seed in (1, 2))
    return sample(change(loaders.model("vace")), **controlled(loaders, *controls, length=LENGTH))


CASES = {
    "the Wan node": (long, windowed, {}),
    "a loop, with FreeNoise": (
        long,
        windowed,
        {"context_schedule": "looped_uniform", "closed_loop": True, "context_stride": 2, "freenoise": True},
    ),
    "the general node": (long, general, {}),
    "windows of rows": (long, general, {"dim": 3, "context_length": 3}),
    "a prompt for each window": (two_prompts, windowed, {"split_conds_to_windows": True}),
    "EasyCache": (cached, general, {"causal_window_fix": False}),
    "image-to-video": (i2v, windowed, {"retain_first_frame": True}),
    "5B with a start image": (five_b, general, {"latent_retain_index_list": "0"}),
    "VACE": (vace, windowed, {}),
}


IN_CI = [("windows of rows", "our loader"), ("EasyCache", "node last"), ("image-to-video", "node first")]


@pytest.mark.parametrize(
    ("case", "route"), [x if x in IN_CI else exhaustive(*x) for x in itertools.product(CASES, ROUTES)]
)
def test_windows_give_the_stock_result(assert_parity, stock, stock_twice, case, route):
    base, node, inputs = CASES[case]

    def graph(loaders):
        return base(loaders, lambda model: node(model, **inputs))

    assert_differ(stock_twice(graph)[0], stock(lambda loaders: base(loaders, lambda model: model)))
    assert_parity(graph, route)
