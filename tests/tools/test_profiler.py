"""Profiles of pipelines: in a pool, on ranks that run the script, and alone."""

import os
import signal

import pytest
import torch

import wan_sp
from support import models
from support.models import assert_same, request
from support.processes import is_alive
from support.traces import lies_within, slices_by_track
from testbed.waiting import eventually
from wan_sp.sp_backend.errors import InputError

FORWARD, VAE = "transformer forward", "VAE round"
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
EVEN = {"height": 64, "width": 64, "guidance_scale": 1.0}  # 3 x 4 x 4 tokens, and a forward a step.


def bytes_of_a_forward(config):
    """On two ranks, each sends half of its queries, keys, values and results, and all of its output."""
    own_tokens, width = 3 * 4 * 4 // 2, config.num_attention_heads * config.attention_head_dim
    assert config.num_attention_heads % 2 == 0
    return 4 * own_tokens * (config.num_layers * 4 * width // 2 + 4 * config.out_channels)


def forwards(profile):
    return [log.work[FORWARD].count if FORWARD in log.work else 0 for log in profile.read().ranks.values()]


def hooks_of(pipe):
    modules = [*pipe.transformer.modules(), *pipe.vae.modules()]
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules)


@pytest.mark.parametrize(
    "devices",
    [
        "cpu",
        pytest.param("cuda:0,cuda:0", marks=pytest.mark.gpu),
        pytest.param("cuda:0,cuda:1", marks=[pytest.mark.gpu, two_gpus]),
    ],
)
def test_a_pool_reports_its_forwards_and_their_bytes_on_the_callers_clock(load, tmp_path, devices):
    pipe = load("t2v", 2, devices).to(devices.partition(",")[0])
    pipe(**request(**EVEN, output_type="latent"))  # The first call has jobs of its own.
    with wan_sp.profile(pipe) as profile, profile.span("the call"):
        pipe(**request(**EVEN, output_type="latent"))
    for log in profile.read().ranks.values():
        assert log.work.keys() == {FORWARD}
        assert log.collectives["all-to-all"].bytes == 2 * bytes_of_a_forward(pipe.transformer.config)
        assert log.work[FORWARD].waiting == pytest.approx(sum(x.waiting for x in log.collectives.values()))
        assert 0 < log.work[FORWARD].waiting < log.work[FORWARD].seconds
    assert forwards(profile) == [2, 2]

    profile.write_trace(tmp_path / "trace.json")
    tracks = slices_by_track(tmp_path / "trace.json")
    (call,) = tracks["caller", "work"]
    for rank in ("rank 0", "rank 1"):
        spans = [x for x in tracks[rank, "work"] if x["name"] == FORWARD]
        assert all(lies_within(span, call) for span in spans)
        assert all(any(lies_within(x, span) for span in spans) for x in tracks[rank, "work"])


def test_reading_and_resetting_wait_for_the_calls_in_flight(load):
    pipe, inputs = load(), models.transformer_inputs("t2v", 1, 3, 8, 8)
    with torch.no_grad(), wan_sp.profile(pipe) as profile:
        in_flight = [pipe.transformer(**inputs) for _ in range(3)]
        assert forwards(profile) == [3, 3]
        in_flight.append(pipe.transformer(**inputs))
        profile.reset()
        assert forwards(profile) == [0, 0]


def test_the_video_is_the_same_and_the_figures_outlive_the_pipeline(load, video):
    pipe = load(cfg_parallel=False)
    profile = wan_sp.profile(pipe)
    with pytest.raises(InputError, match="stop that profile first"):
        wan_sp.profile(pipe)
    assert_same(pipe(**request()).frames, video())
    pipe.close()
    profile.stop()
    load()(**request())
    assert forwards(profile) == [4, 4]
    assert all(log.work[VAE].count for log in profile.read().ranks.values())
    assert profile.read().gaps == ()
    with pytest.raises(wan_sp.WanSPError, match="was closed"):
        wan_sp.profile(pipe)


@pytest.mark.exhaustive
def test_fresh_workers_go_on_recording_and_the_loss_is_reported(load, ranks):
    pipe, call = load(), request(**EVEN, output_type="latent")
    with wan_sp.profile(pipe) as profile:
        pipe(**call)
        assert forwards(profile) == [2, 2]
        pipe(**call)
        victim = ranks(2).pool.pids[1]
        os.kill(victim, signal.SIGKILL)
        assert eventually(lambda: not is_alive(victim) and not ranks(2).pool.pids)
        assert forwards(profile) == [2, 2]
        assert not ranks(2).pool.pids
        pipe(**call)
    assert forwards(profile) == [4, 4]
    assert "Workers have ended" in str(profile)


def profile_as_a_rank(mesh, folder):
    with wan_sp.WanSPPipeline.from_pretrained(folder, devices="cpu") as pipe:
        hooks = hooks_of(pipe)
        with wan_sp.profile(pipe) as profile:
            pipe(**request(**EVEN))
        assert hooks_of(pipe) == hooks
        return profile.read(), bytes_of_a_forward(pipe.transformer.config)


def test_ranks_that_run_the_script_each_get_the_figures_of_all(ranks, folder):
    (report, size), (other, _) = ranks(2).run(profile_as_a_rank, folder())
    assert report.ranks == other.ranks
    assert list(report.ranks) == [0, 1]
    for log in report.ranks.values():
        assert (log.work[FORWARD].count, log.work.keys()) == (2, {FORWARD, VAE})
        assert 0 <= log.work[FORWARD].bytes - 2 * size <= log.collectives["control"].bytes


def profile_guidance(pipe):
    with wan_sp.profile(pipe) as profile:
        pipe(**request(output_type="latent"))
    return forwards(profile)


def profile_guidance_as_a_rank(mesh, folder):
    with wan_sp.WanSPPipeline.from_pretrained(folder, devices="cpu") as pipe:
        return profile_guidance(pipe)


def test_guidance_passes_stay_cfg_parallel_while_they_are_profiled(load, ranks, folder):
    assert [profile_guidance(load()), *ranks(2).run(profile_guidance_as_a_rank, folder())] == [[2, 2]] * 3


@pytest.mark.parametrize("devices", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_one_rank_has_work_and_no_collectives(load, devices):
    pipe = load("a14b", 1, devices).to(devices)
    hooks = hooks_of(pipe)
    with wan_sp.profile(pipe) as profile:
        pipe(**request("a14b"))
    assert hooks_of(pipe) == hooks
    assert forwards(profile) == [4]
    assert VAE in str(profile)
    assert "No collectives" in str(profile)


def test_a_stock_pipeline_is_refused(stock):
    with pytest.raises(InputError, match="A WanPipeline cannot be profiled; pass"):
        wan_sp.profile(stock())
