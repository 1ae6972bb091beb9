"""Tests of the placement engine that run against both adapters, each beside its own stock model.

A subclass of `PlacementSuite` has a fixture `build(placement, memory=None, is_plain=False)`. It returns a
`Subject` whose weights are in host memory. Unless it `is_plain`, they may be quantized and have LoRAs.
"""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from support import uploads
from testbed.room import limit
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.weights import PLACEMENTS, upload
from wan_sp.weights.placement import WeightPlacement
from wan_sp.weights.placement_choice import Demand

each_placement = pytest.mark.parametrize("placement", PLACEMENTS)


class Subject(NamedTuple):
    weights: WeightPlacement
    blocks: torch.nn.ModuleList
    run: Callable
    """Runs a forward that needs no memory for activations. Pass `may_overlap=False` if it has hooks."""
    assert_stock: Callable
    """Checks the result of `run`."""
    stock_blocks: Callable
    """Returns the blocks of a plain stock model."""
    share_on_device: Callable


def after_block(patch, index, action):
    """Act after a block of the models built from now on. A script's hook would make a forward wait."""
    leave = WeightPlacement.after_block

    @functools.wraps(leave)
    def left(self, n, *args):
        leave(self, n, *args)
        if n == index:
            action()

    patch.setattr(WeightPlacement, "after_block", left)


def last_matrix(block):
    return [x for x in block.parameters() if x.ndim == 2][-1]


class PlacementSuite:
    @each_placement
    def test_cold_warm_and_evicted_give_the_stock_result_with_delays(self, build, monkeypatch, placement):
        uploads.delay(monkeypatch, seed=0, piece_bytes=2**13)
        subject = build(placement)
        for is_evicted in (False, False, True):
            if is_evicted:
                subject.weights.evict()
            subject.assert_stock(subject.run())
            assert (subject.weights.current, uploads.threads()) == (placement, [])

    @each_placement
    def test_the_first_block_runs_before_the_second_has_been_read(self, build, monkeypatch, placement):
        gate = uploads.Gate(monkeypatch, after=1)
        after_block(monkeypatch, 0, gate.open)
        subject = build(placement)
        subject.assert_stock(subject.run())
        assert (gate.passed_when_opened, gate.passed, uploads.threads()) == (1, len(subject.blocks), [])

    @pytest.mark.parametrize(("placement", "share"), [("replicate", 0), ("shard", 0), ("offload", 1)])
    def test_a_warm_forward_uploads_only_what_is_offloaded(self, build, monkeypatch, placement, share):
        subject = build(placement)
        subject.run()
        gate = uploads.Gate(monkeypatch)
        subject.run()
        assert gate.passed == share * len(subject.blocks)

    def test_a_hook_may_read_any_weight_of_a_model_that_fits_in_the_first_forward(self, build, monkeypatch):
        subject, read = build("auto", is_plain=True), []
        monkeypatch.setattr(
            DeviceMemory, "spared_bytes", lambda _, room, __: room
        )  # Others would like it all.
        last = subject.blocks[-1]
        subject.blocks[0].ffn.register_forward_pre_hook(
            lambda *_: read.extend(x + 0 for x in last.parameters())
        )
        subject.assert_stock(subject.run(may_overlap=False))
        for ours, stock in zip(read, subject.stock_blocks()[-1].parameters(), strict=True):
            assert torch.equal(ours, stock)

    @pytest.mark.parametrize("placement", ["shard", "offload"])
    def test_a_streamed_matrix_is_refused_once_its_block_has_run(self, build, placement):
        subject = build(placement)
        subject.run()
        with pytest.raises(UnsupportedError, match="weight"):
            last_matrix(subject.blocks[-1]).sum()

    @each_placement
    def test_an_error_in_the_thread_ends_the_forward_and_the_next_is_right(self, build, placement):
        subject, read = build(placement), upload._Ring.upload
        calls = iter(range(len(subject.blocks)))

        def failing(*args):
            if next(calls) == 2:
                raise OSError("The disk has gone.")
            return read(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(upload._Ring, "upload", failing)
            with pytest.raises(OSError, match="disk has gone"):
                subject.run()
        assert uploads.threads() == []
        subject.assert_stock(subject.run())

    def test_auto_streams_only_what_does_not_fit_and_eviction_frees_all(self, build, monkeypatch):
        subject = build("auto", is_plain=True)
        weights, expected = subject.weights, subject.run()
        whole, count = weights.resident_bytes, len(subject.blocks)
        assert (weights.current, subject.share_on_device()) == ("replicate", 1)
        weights.evict()
        assert (weights.resident_bytes, subject.share_on_device()) == (0, 0)
        limit(monkeypatch, whole - 1)
        assert weights.lacks(1, "auto", Demand(0))
        assert torch.equal(subject.run(), expected)
        gate = uploads.Gate(monkeypatch)
        subject.assert_stock(subject.run())
        assert (weights.division, gate.passed) == (("offload", count - 3, count), 3)  # Two make the slots.
        assert weights.resident_bytes < whole

    @pytest.mark.parametrize("placement", ["auto", "replicate", "shard"])
    def test_another_model_gets_single_blocks_and_they_come_back_behind_the_first(self, build, placement):
        with pytest.MonkeyPatch.context() as patch:
            gates = []
            after_block(patch, 0, lambda: [gate.open() for gate in gates])
            subject = build(placement)
            subject.run()
            weights, block = subject.weights, subject.weights.footprint().blocks[0]
            limit(patch, size := weights.resident_bytes)
            slots = 2 * block * (placement == "shard")
            weights.memory.make_room(slots + block + 1)
            assert weights.resident_bytes == size - slots - 2 * block
            gates.append(gate := uploads.Gate(patch, after=0))
            subject.assert_stock(subject.run())
        assert (gate.passed_when_opened, gate.passed, weights.resident_bytes) == (0, 2, size)

    def test_a_decode_costs_blocks_once_and_then_has_its_room(self, build, monkeypatch):
        subject = build("auto", is_plain=True)
        subject.run()
        weights, held = subject.weights, []
        limit(monkeypatch, weights.resident_bytes)
        for _ in range(2):
            weights.memory.evict_until(weights.footprint().blocks[0] // 2)
            held.append(weights.resident_bytes)
            weights._runs = [0, 0]  # As when a second expert runs between.
            subject.assert_stock(subject.run())
            held.append(weights.resident_bytes)
        assert len(set(held[1:])) == 1

    @pytest.mark.parametrize("placement", ["shard", "offload"])
    def test_eviction_frees_the_buffers_without_the_garbage_collector(self, build, placement):
        subject = build(placement)
        subject.run()
        slot = weakref.ref(subject.weights._placed.stream._slots[0])
        gc.disable()
        try:
            subject.weights.evict()
            assert slot() is None
        finally:
            gc.enable()
