"""How blocks are divided into resident and streamed ones, and how a device's memory is freed and measured."""

from itertools import pairwise

import pytest

from wan_sp.sp_backend import memory
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.memory import HEADROOM_BYTES, ActivationPeaks, DeviceMemory
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.weights.division import Division, Footprint, StreamingWork, cover_flops, divide, faster_streaming

BLOCK = 351_000_000
EXPERT = Footprint([BLOCK] * 40, 40 * BLOCK, 0, (5120, 13824))


@pytest.mark.parametrize("blocks", [1, 2, 3, 30, 40, 64])
def test_streamed_blocks_are_spread_out_never_first_and_only_added_to(blocks):
    before = []
    for resident in reversed(range(blocks)):
        streamed = Division("offload", resident, blocks).streamed
        assert (len(streamed), 0 in streamed) == (blocks - resident, not resident)
        assert set(before) < set(streamed)
        if len(streamed) <= blocks // 2:
            assert all(b - a > 1 for a, b in pairwise(streamed))
        before = streamed


@pytest.mark.parametrize(
    ("room", "ranks", "link", "expected"),
    [
        (80, 2, 12, ("replicate", 40)),
        (56, 2, 12, ("shard", 14)),
        (56, 2, 1, ("offload", 27)),
        (56, 1, 12, ("offload", 27)),
        (40, 2, 12, ("offload", 19)),
        (1, 2, 12, ("offload", 0)),
    ],
    ids=["both fit", "70%", "slow link", "one rank", "shards do not fit", "nothing fits"],
)
def test_two_experts_divide_the_room_and_one_pair_of_slots(room, ranks, link, expected):
    rates = GroupRates(link * 1e9, 12e9, 165e12, 165e12)
    assert divide(EXPERT, room * BLOCK, 0.5, ranks, 16800, rates) == (*expected, 40)


@pytest.mark.parametrize(
    ("ranks", "link", "from_host", "changes", "expected"),
    [
        (2, 12, 24, {}, "shard"),
        (2, 3, 6, {}, "shard"),
        (4, 3, 6, {}, "offload"),
        (2, 3, 12, {}, "offload"),
        (2, 3, 12, {"source_bytes": 56e9}, "shard"),
        (2, 3, 12, {"cover_flops": 600e12}, "shard"),
        (2, 4, 12, {"merged_values": 14e9}, "shard"),
    ],
    ids=["x16", "x4", "four at x4", "slow link", "fp32 file", "long video", "LoRA"],
)
def test_the_faster_way_to_stream_14b_in_fp8(ranks, link, from_host, changes, expected):
    work = StreamingWork(14e9, 14e9, 40 * cover_flops(5120, 13824, 4000))
    rates = GroupRates(link * 1e9, from_host * 1e9, 165e12, 165e12)
    assert faster_streaming(work._replace(**changes), ranks, rates) == expected


class Whole:
    def __init__(self, size):
        self.resident_bytes = size

    def evict(self):
        self.resident_bytes = 0


class InBlocks(Whole):
    def __init__(self, size, last_forward):
        super().__init__(size)
        self.last_forward = last_forward

    def give_up(self, size):
        self.resident_bytes = max(0, self.resident_bytes - size)


@pytest.mark.parametrize(
    ("size", "is_for_blocks", "left"),
    [(5, False, [1, 30, 20, 15]), (41, False, [0, 30, 0, 0]), (35, True, [1, 0, 20, 15])],
)
def test_who_makes_room(size, is_for_blocks, left):
    device, models = DeviceMemory(CPU), [Whole(1), Whole(30), InBlocks(20, 2), InBlocks(20, 1)]
    device.evictables.update(models)
    device.free_bytes = lambda: 71 - sum(x.resident_bytes for x in models)
    assert device.spared_bytes(60, activations=11) == 1
    device.make_room(size, InBlocks(0, 3) if is_for_blocks else None)
    assert [x.resident_bytes for x in models] == left


def test_an_estimate_follows_the_real_peak_and_is_lowered_only_for_known_inputs(monkeypatch):
    peaks, estimate = ActivationPeaks(), HEADROOM_BYTES + 1000

    def after_a_forward(inputs, old_peak, peak):
        readings = iter([(5000, old_peak), (5000, peak)])
        monkeypatch.setattr(memory, "_allocated_and_peak", lambda _: next(readings))
        peaks.bytes_for(estimate, inputs)
        peaks.begin(CPU)
        peaks.end(CPU)
        return peaks.bytes_for(estimate, inputs) - HEADROOM_BYTES

    assert after_a_forward("small", 5000, 5500) == 600
    assert after_a_forward("small", 5000, 5100) == 600
    assert after_a_forward("after a decode", 9000, 9000) == 1000
    assert after_a_forward(None, 5000, 5500) == 1000
    assert after_a_forward(None, 5000, 7000) == 2400
