"""Profiles of a mesh, the clock of a GPU, and the trace."""

import dataclasses
import json
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import wan_sp
from support.traces import slices_by_track
from wan_sp.sp_backend.collectives import AsyncAllToAll, all_to_all, neighbour_exchange
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.recording import clock, log
from wan_sp.sp_backend.recording.recorder import Recorder
from wan_sp.tools.profiler import collectors
from wan_sp.tools.profiler.report import Report

CPU = torch.device("cpu")
LINKS = [
    "cpu",
    pytest.param("cuda:0,cuda:0", marks=pytest.mark.gpu),
    pytest.param(
        "cuda:0,cuda:1",
        marks=[pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")],
    ),
]


def use_every_kind(group):
    """Rank r sends 10 r + p floats to peer p, and 7 halves to the next rank. The last broadcasts 5 bytes."""
    me, peers, zeros = group.rank, range(group.size), torch.zeros(99, device=group.device)
    all_to_all([zeros[: 10 * me + peer] for peer in peers], [(10 * peer + me,) for peer in peers], group)
    parts = {} if group.next is None else {group.next: zeros[:7].half()}
    neighbour_exchange(parts, {} if group.previous is None else {group.previous: (7,)}, zeros.half(), group)
    group.start_broadcast(zeros[:5].byte(), group.size - 1).wait()
    group.broadcast_object("a heron")
    group.all_gather_object(me)
    group.any(False)
    group.barrier()


def counts(report):
    return {
        rank: {kind: (stats.count, stats.bytes) for kind, stats in each.collectives.items() if stats.count}
        for rank, each in report.ranks.items()
    }


def expected_counts(degree, times=1):
    def of(me):
        told = len('"a heron"\n') * (me == 0) + len(f"{me}\n") + 8
        once = {
            "all-to-all": (1, 4 * sum(10 * me + peer for peer in range(degree) if peer != me)),
            "neighbour swap": (1, 2 * 7 * (me < degree - 1)),
            "broadcast": (1, 5 * (degree - 1) * (me == degree - 1)),
            "control": (4, told * (degree - 1)),
        }
        return {kind: (times * count, times * size) for kind, (count, size) in once.items()}

    return {rank: of(rank) for rank in range(degree)}


def read_reset_and_stop(mesh):
    use_every_kind(mesh.sp)
    with wan_sp.profile(mesh) as profile:
        use_every_kind(mesh.sp)
        first = profile.read()
        use_every_kind(dataclasses.replace(mesh.sp))
        second = profile.read()
        use_every_kind(mesh.sp)
        profile.reset()
        empty = profile.read()
        use_every_kind(mesh.sp)
    use_every_kind(mesh.sp)
    return first, second, empty, profile.read()


@pytest.mark.parametrize("devices", LINKS)
def test_every_rank_reads_the_counts_and_bytes_of_all(ranks, devices):
    degree = 3 if devices == "cpu" else 2
    for first, second, empty, last in ranks(degree, devices).run(read_reset_and_stop):
        assert counts(first) == counts(last) == expected_counts(degree)
        assert counts(second) == expected_counts(degree, times=2)
        assert counts(empty) == {rank: {} for rank in range(degree)}
        for each in second.ranks.values():
            assert all(0 <= x.waiting <= x.seconds for x in each.collectives.values())


def on_cfg_groups(mesh):
    with wan_sp.profile(mesh) as profile:
        use_every_kind(mesh.cfg_group)
    return counts(profile.read())


def test_the_traffic_of_cfg_groups_is_recorded_too(ranks):
    half = expected_counts(2)
    assert ranks(4).run(on_cfg_groups)[0] == {rank: half[rank % 2] for rank in range(4)}


def calls_into_profiling(mesh):
    """How many there are before a profile, in it, and after it."""

    def count():
        files = []
        sys.setprofile(lambda frame, event, function: files.append((frame.f_code.co_filename, function)))
        try:
            use_every_kind(mesh.sp)
        finally:
            sys.setprofile(None)
        return sum(
            "sp_backend/recording" in file or (file.endswith("group.py") and function in instruments)
            for file, function in files
        )

    instruments = (time.perf_counter, time.time, time.monotonic)
    before = count()
    with wan_sp.profile(mesh):
        during = count()
    return before, during, count()


def test_no_code_of_the_profiler_runs_while_it_is_off(ranks):
    for before, during, after in ranks(2).run(calls_into_profiling):
        assert before == after == 0 < during


def overlap_transfers(mesh):
    group, send = mesh.sp, torch.zeros(8, device=mesh.device)
    with wan_sp.profile(mesh) as profile:
        for _ in range(2):
            exchanges = [AsyncAllToAll(send, [4, 4], [4, 4], group) for _ in range(3)]
            for exchange in exchanges:
                exchange.wait()
    return profile.read()


@pytest.mark.parametrize("devices", LINKS)
def test_transfers_that_overlap_get_tracks_of_their_own(ranks, tmp_path, devices):
    ranks(2, devices).run(overlap_transfers)[0].write_trace(tmp_path / "trace.json")
    tracks = slices_by_track(tmp_path / "trace.json")
    for rank in ("rank 0", "rank 1"):
        assert [x["name"] for x in tracks[rank, "work"]] == ["wait: all-to-all"] * 6
        lanes = [tracks[key] for key in tracks if key[0] == rank and key[1] != "work"]
        assert [[x["args"]["bytes sent"] for x in lane] for lane in lanes] == [[16, 16]] * 3


def with_a_host_whose_clock_began_later(mesh):
    """The second rank's time of day is 1000 s further from its `perf_counter`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectors, "socket", SimpleNamespace(gethostname=lambda: f"host {mesh.sp.rank}"))
        patch.setattr(
            collectors, "time", SimpleNamespace(time=lambda: 1000 * mesh.sp.rank, perf_counter=float)
        )
        with wan_sp.profile(mesh) as profile:
            mesh.sp.barrier()
    return [each.collective_timeline[0].end for each in profile.read().ranks.values()]


def test_other_hosts_are_put_on_the_readers_clock(ranks):
    on_first, on_second = ranks(2).run(with_a_host_whose_clock_began_later)
    assert [a - b for a, b in zip(on_first, on_second, strict=True)] == pytest.approx([1000, 1000])


def fail_alone_within_a_profile(mesh):
    """Stopping is a collective, which a rank that is failing must keep out of."""
    with pytest.raises(ZeroDivisionError), wan_sp.profile(mesh) as profile:
        _ = mesh.sp.barrier(), 1 / 0
    return profile.read()


def test_a_rank_that_raises_keeps_its_own_figures_and_says_so(ranks):
    for rank, report in enumerate(ranks(2).run(fail_alone_within_a_profile)):
        assert counts(report) == {rank: {"control": (1, 0)}}
        assert "other ranks' latest figures are missing" in str(report)


def test_a_mesh_has_one_profile_at_a_time_and_a_dropped_one_lets_go():
    mesh = Mesh.solo(CPU)
    profile = wan_sp.profile(mesh)
    with pytest.raises(InputError, match="stop that profile first"):
        wan_sp.profile(mesh)
    del profile
    assert mesh.sp.state.recorder is None


def test_a_long_profile_keeps_its_totals_and_only_the_latest_entries(monkeypatch):
    monkeypatch.setattr(log, "KEPT", 100)
    recorder = Recorder(CPU)
    for size in range(1000):
        with recorder.waiting_for(recorder.post("broadcast", size)):
            pass
    assert len(recorder._ended) < 300
    taken = recorder.take()
    assert (taken.collectives["broadcast"].count, taken.collectives["broadcast"].bytes) == (1000, 499_500)
    assert [entry.bytes for entry in taken.collective_timeline] == list(range(900, 1000))
    assert "leaves out the earliest 900 entries" in str(Report(1.0, {0: taken}, log.Log()))


def test_a_trace_that_cannot_be_written_is_refused_and_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with wan_sp.profile(Mesh.solo(CPU)) as profile:
        for name in ("missing/trace.json", "folder"):
            with pytest.raises(InputError, match="The trace cannot be written"):
                profile.write_trace(tmp_path / name)
        profile.write_trace(tmp_path / "trace.json")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["folder", "trace.json"]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


class FakeGPU:
    """A GPU whose stream runs only when told to, and that holds to CUDA's rules for events."""

    def __init__(self, patch):
        self.now = self.host = 0.0
        self.queue, self.synchronizations = [], 0
        gpu = self

        class Event:
            def __init__(self, enable_timing):
                self.at = None

            def record(self, stream):
                gpu.queue.append(self)

            def query(self):
                return self.at is not None

            def elapsed_time(self, later):
                return 1000 * (later.at - self.at)  # It raises unless both are done.

            def synchronize(self):
                gpu.synchronize()

        patch.setattr(torch.cuda, "Event", Event)
        patch.setattr(torch.cuda, "current_stream", lambda device: None)
        patch.setattr(torch.cuda, "synchronize", self.synchronize)
        patch.setattr(clock, "time", self)

    def perf_counter(self):
        return self.host

    def run(self):
        """The queue holds events, and kernels as their seconds."""
        for item in self.queue:
            if isinstance(item, float):
                self.now += item
            else:
                item.at = self.now
        self.queue.clear()

    def synchronize(self, device=None):
        self.synchronizations += 1
        self.run()


def test_on_a_gpu_the_times_are_the_streams_and_only_reading_waits_for_it(monkeypatch):
    gpu = FakeGPU(monkeypatch)
    gpu.host = 50.0
    recorder = Recorder(torch.device("cuda:0"))
    gpu.synchronizations = 0
    for index in range(2000):
        with recorder.working("forward"):
            collective = recorder.post("all-to-all", 3)
            gpu.queue.append(0.75)  # Attention, which hides that much of the transfer.
            with recorder.waiting_for(collective):
                gpu.queue.append(0.25)
            gpu.queue.append(1.0)
        if index % 100 == 0:
            gpu.run()
    assert gpu.synchronizations == 0
    assert len(recorder._ended) < 600  # What the GPU has done is let go of.

    gpu.host += 4000 * 1.001  # The host's clock runs a little faster.
    taken = recorder.take()
    assert taken.collectives["all-to-all"] == log.Stats(2000, 6000, seconds=2000, waiting=500)
    assert taken.work == {"forward": log.Stats(2000, 6000, seconds=4000, waiting=500)}
    assert (taken.work_timeline[0].start, taken.work_timeline[-1].end) == pytest.approx((50, gpu.host))


@pytest.mark.gpu
def test_recording_does_not_wait_for_a_real_gpu_and_reading_does():
    recorder, done = Recorder(torch.device("cuda:0")), torch.cuda.Event()
    with recorder.working("forward"), recorder.waiting_for(recorder.post("all-to-all", 1)):
        torch.cuda._sleep(2 * 10**9)
    done.record()
    assert not done.query()
    taken = recorder.take()
    assert done.query()
    assert taken.work["forward"].seconds >= taken.work["forward"].waiting > 0
