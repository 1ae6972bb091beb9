"""Every Wan model that ComfyUI loads gives the stock result on three ranks."""

import pytest

from support.matrix import matrix
from testbed.comfyui.graphs import ROUTES, Parallelized, assert_differ, assert_same
from testbed.comfyui.variants import VARIANTS, animate_2


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", VARIANTS)
def test_ignoring_a_signal_would_be_noticed(stock, stock_twice, case):
    variant = VARIANTS[case]
    first, _ = stock_twice(variant)
    for signal in variant.signals:
        assert_differ(stock(variant.with_other(signal)), first, signal)


@matrix(every=2, case=VARIANTS, route=ROUTES)
def test_a_variant_gives_the_stock_result(assert_parity, case, route):
    assert_parity(VARIANTS[case], route)


ANIMATE_2 = {"plain": {}, "a pose that ends": {"pose_end_percent": 0.5}, "cached": {"cache": "default"}}
ANIMATE_2 |= {"cached in int8": {"cache": "int8"}}


@matrix(degree=[2, 3], case=ANIMATE_2)
def test_animate_2_gives_the_stock_result_and_no_block_gathers(server, stock, degree, case):
    if not (server.base / "models/diffusion_models/animate 2.safetensors").exists():
        pytest.skip("this ComfyUI has no Animate 2")
    variant = animate_2(**ANIMATE_2[case])
    expected, start = stock(variant), len(server.log)
    assert_differ(stock(variant.with_other("pose_video")), expected)
    assert_same(server.run(variant(Parallelized(degree, cfg_parallel="off"))), expected)
    assert "gathers all the tokens" not in server.log[start:]
