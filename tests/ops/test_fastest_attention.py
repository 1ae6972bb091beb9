"""The choice of the fastest exact kernel. The kernels here are torch's on a CPU, with made-up times."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from wan_sp.ops import fastest_attention
from wan_sp.ops.attention import AttentionKernel
from wan_sp.ops.fastest_attention import FastestAttention
from wan_sp.sp_backend.recording import clock


def attention(query, key, value, scale=None):
    inputs = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*inputs, scale=scale).transpose(1, 2)


def in_8_bits(query, key, value, scale):
    return attention(*(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (query, key, value)), scale)


def with_one_nan(*inputs):
    output = attention(*inputs)
    output[0, 1, 0, 0] = torch.nan
    return output


def unavailable(*_):
    raise RuntimeError("No kernel image is available.")


def inputs(queries=130, keys=140, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, n, 5, 16, generator=generator).to(dtype) for n in (queries, keys, keys)]


@pytest.fixture
def among(monkeypatch):
    """Return a choice among kernels, each given as its function and its time where stock's is 1."""
    now, calls = [0.0], Counter()
    monkeypatch.setattr(fastest_attention, "MIN_TOKENS", 128)
    monkeypatch.setattr(clock.HostClock, "mark", lambda _: clock.Mark(now[0], is_known=True))

    def timed(name, function, seconds):
        def run(*args):
            now[0] += seconds
            calls[name] += 1
            return function(*args)

        return run

    def among(**kernels):
        rows = [AttentionKernel(name, name, function=timed(name, *x)) for name, x in kernels.items()]
        monkeypatch.setattr(fastest_attention, "_candidates", lambda device: rows)
        return FastestAttention(timed("stock", attention, 1)), calls

    return among


@pytest.mark.parametrize(
    ("kernels", "winner"),
    [
        ({"a": (attention, 0.8), "b": (attention, 0.6), "c": (attention, 2)}, ["b"]),
        ({"a": (attention, 0.95)}, []),
        ({"a": (attention, 0.6), "b": (attention, 0.58)}, ["a"]),
        (
            {"a": (in_8_bits, 0.1), "b": (with_one_nan, 0.1), "c": (unavailable, 0), "d": (attention, 0.8)},
            ["d"],
        ),
        ({"ignores the scale": (lambda *x: attention(*x[:3]), 0.1)}, []),
    ],
    ids=["the fastest", "a tie with stock", "a tie of two", "failures", "another result"],
)
@torch.no_grad()
def test_the_winner_is_exact_and_clearly_faster(among, kernels, winner):
    fastest, _ = among(**kernels)
    assert torch.equal(fastest(*inputs(), 0.5), attention(*inputs(), 0.5))
    assert (fastest.take_used(), fastest.take_used()) == (winner, [])


@torch.no_grad()
def test_one_trial_of_three_calls_serves_like_sizes_and_draws_no_random_number(among):
    (fastest, calls), state = among(a=(attention, 0.5)), torch.get_rng_state()
    for sizes in (130, 140), (130, 140), (200, 250):
        fastest(*inputs(*sizes))
    assert calls == {"stock": 3, "a": 3 + 3}
    fastest(*inputs(130, 260))
    assert calls["stock"] == 6
    assert torch.equal(state, torch.get_rng_state())


def test_short_calls_fp32_and_training_keep_stocks_kernel(among):
    fastest, calls = among(a=(attention, 0.1))
    fastest(*inputs())
    with torch.no_grad():
        for each in inputs(queries=127), inputs(keys=127), inputs(dtype=torch.float32):
            fastest(*each)
    assert calls == {"stock": 4}


@pytest.mark.parametrize(
    ("major", "tried"), [(7, []), (8, ["flash", "cudnn"]), (9, ["flash", "_flash_3", "cudnn"])]
)
def test_only_exact_kernels_that_are_built_for_the_gpu_are_tried(monkeypatch, major, tried):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(AttentionKernel, "is_installed", lambda kernel: True)
    assert [x.name for x in fastest_attention._candidates.__wrapped__(torch.device("cuda"))] == tried
