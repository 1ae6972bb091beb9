"""Every Wan model that ComfyUI loads gives the stock result on three ranks."""

import pytest

from support.matrix import matrix
from testbed.comfyui.graphs import ROUTES, assert_differ
from testbed.comfyui.variants import VARIANTS


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", VARIANTS)
def test_ignoring_a_signal_would_be_noticed(stock, stock_twice, case):
    variant = VARIANTS[case]
    first, _ = stock_twice(variant)
    for signal in variant.signals:
        assert_differ(stock(variant.with_other(signal)), first, signal)


@matrix(case=VARIANTS, route=ROUTES)
def test_a_variant_gives_the_stock_result(assert_parity, case, route):
    assert_parity(VARIANTS[case], route)
