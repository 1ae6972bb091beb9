import time

import pytest
import torch

import wan_sp
from wan_sp.sp_backend import device_speeds
from wan_sp.sp_backend.device_speeds import find_speeds, read_speeds, rounded


@pytest.mark.parametrize("wanted", ["1,0.5", " 1 , .5 ", [1, 0.5], (1.0, "0.5"), torch.tensor([1, 0.5])])
def test_speeds_are_read_as_people_write_them(wanted):
    assert read_speeds(wanted, 2) == (1, 0.5)


@pytest.mark.parametrize("wanted", ["", "fast", "1;2", "1,0", "1,-1", "1,nan", "1,inf", [], 2, None, "1,2,3"])
def test_other_speeds_are_refused(wanted):
    with pytest.raises(wan_sp.WanSPError, match="device_speeds"):
        read_speeds(wanted, 2)


def test_noise_in_a_measurement_does_not_change_the_shares():
    assert rounded([100, 95, 51, 49]) == (1, 1, 0.5, 0.5)


@pytest.mark.parametrize("speed", [0.85, 0.43, 0.176, 0.01])
def test_a_slow_gpu_is_rounded_as_finely_as_a_fast_one(speed):
    assert rounded([1, speed])[1] == pytest.approx(speed, rel=0.036)


def on_a_make_believe_clock(mesh, wanted):
    """A round takes the second rank twice as long."""
    ticks = iter(range(10**6))
    clock = type(time)("time")
    clock.perf_counter = lambda: next(ticks) * (1 + mesh.sp.rank) / 100
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_speeds, "time", clock)
        return find_speeds(wanted, mesh.sp)


@pytest.mark.parametrize(("wanted", "expected"), [("measure", (1, 0.5)), ("auto", (1, 1))])
def test_like_devices_are_measured_only_on_request(ranks, wanted, expected):
    assert ranks(2).run(on_a_make_believe_clock, wanted) == [expected] * 2


def disagree(mesh):
    with pytest.raises(wan_sp.WanSPError, match="ranks differ in device_speeds"):
        find_speeds([1, 1 + mesh.sp.rank], mesh.sp)
    return "refused"


def test_ranks_must_be_given_the_same_speeds(ranks):
    assert ranks(2).run(disagree) == ["refused"] * 2


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_are_measured(ranks):
    first, second = ranks(2, "cuda:0,cuda:0").pool.speeds("measure")
    assert 0 < min(first, second) <= max(first, second) == 1
