"""Ranks that each run the user's script."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

import wan_sp
from support import models
from support.matrix import exhaustive
from support.models import assert_same, request
from support.processes import PROGRAMS, is_alive, listening
from testbed.waiting import eventually

slow = pytest.mark.exhaustive


def differ(mesh):
    """The error of each mistake, and then results, which show that the ranks are still in step."""
    rank, model, vae = mesh.sp.rank, models.transformer(), models.vae()
    inputs, latents = models.transformer_inputs("t2v", 1, 2, 4, 6), models.randn(1, 16, 2, 4, 4)

    def split(how):
        wan_sp.parallelize_vae(vae, own, how)
        return vae

    def under_autocast():
        with torch.autocast("cpu", enabled=bool(rank)):
            model(**inputs)

    mistakes = [
        lambda: model(**models.transformer_inputs("t2v", 1, 2, 4 + 2 * rank, 6 - 2 * rank)),
        lambda: model(**inputs | {"hidden_states": inputs["hidden_states"][:, : 16 - rank]}),
        under_autocast,
        lambda: split("rows").decode(latents[:, :, : 1 + rank]),
        lambda: split(("rows", "cache")[rank]).decode(latents),
        lambda: list(wan_sp.stream_decode(split("rows"), [latents] * (1 + rank))),
        lambda: split("rows").decode(latents) if rank else model(**inputs),
    ]
    errors = []
    with wan_sp.init_mesh(devices="cpu") as own, torch.no_grad():
        wan_sp.parallelize_transformer(model, own)
        for mistake in mistakes:
            with pytest.raises(wan_sp.WanSPError) as raised:
                mistake()
            errors.append(str(raised.value))
        return errors, model(**inputs).sample, split("rows").decode(latents).sample


@torch.no_grad()
def test_different_shapes_or_settings_are_one_clear_error_on_every_rank(ranks):
    (errors, *results), (others, *_) = ranks(2).run(differ)
    assert errors == others
    named = ["hidden_states.shape=(1, 16, 2, 4, 6) but rank 1 has (1, 16, 2, 6, 4)", "hidden_states.shape"]
    named += ["the dtype of the result", "shape=(1, 16, 1, 4, 4)", "split='rows'", "the end of", "the call="]
    for error, words in zip(errors, named, strict=True):
        assert words in error
    assert_same(results[0], models.transformer()(**models.transformer_inputs("t2v", 1, 2, 4, 6)).sample)
    assert_same(results[1], models.vae().decode(models.randn(1, 16, 2, 4, 4)).sample)


def differ_in_a_pipeline(mesh, folder, lora):
    rank, load = mesh.sp.rank, wan_sp.WanSPPipeline.from_pretrained
    with load(folder, devices="cpu", weight_placement=("shard", "replicate")[rank]) as pipe:  # noqa: SIM117
        with pytest.raises(wan_sp.WanSPError, match="Rank 0 has weight_placement='shard'"):
            pipe(**request())
    with load(folder, devices="cpu") as pipe:
        pipe.load_lora_weights(lora, "fast")
        pipe.set_adapters("fast", 0.5 + rank)
        with pytest.raises(wan_sp.WanSPError, match=r"the LoRA strengths=\[0.5\] but rank 1 has \[1.5\]"):
            pipe(**request())
        pipe.set_adapters("fast", 0.5)
        with pytest.raises(Exception, match="division by zero"):
            pipe(**request(callback_on_step_end=lambda *_: {} if rank == 0 else 1 / 0))
        return pipe(**request()).frames


def test_a_pipeline_goes_on_after_its_ranks_differed_or_one_callback_raised(ranks, folder, lora, right_video):
    for ours in ranks(2).run(differ_in_a_pipeline, folder(), lora[0]):
        assert_same(ours, right_video)


def fail_and_go_on(mesh, failing, in_vae):
    def fail(*_):
        undo()
        raise ValueError("the first cause")

    def call(seed):
        if in_vae:
            return vae.decode(models.randn(1, 16, 2, 6, 2, seed=seed)).sample
        return model(
            **models.transformer_inputs("t2v", 1, 2, 4, 6) | {"timestep": torch.tensor([seed])}
        ).sample

    model, vae, outcomes = models.transformer(), models.vae(), []
    with wan_sp.init_mesh(devices="cpu") as own, torch.no_grad():
        expected = call(1)
        wan_sp.parallelize_transformer(model, own)
        wan_sp.parallelize_vae(vae, own, "rows")
        if mesh.sp.rank in failing and in_vae:
            (patch := pytest.MonkeyPatch()).setattr("wan_sp.vae.steps.Attention.run", fail)
            undo = patch.undo
        elif mesh.sp.rank in failing:
            undo = model.blocks[1].register_forward_pre_hook(fail).remove
        for seed in (0, 1):
            try:
                outcomes.append(models.distance(call(seed), expected) < models.TOLERANCE)
            except (ValueError, wan_sp.WanSPError) as error:
                outcomes.append(str(error))
    return outcomes


@pytest.mark.parametrize("in_vae", [False, exhaustive(True)])
def test_a_rank_that_fails_alone_and_goes_on_feeds_nobody_its_next_job(ranks, in_vae):
    outcomes = ranks(3).run(fail_and_go_on, [2], in_vae)
    assert outcomes[2].pop(0) == "the first cause"
    for outcome in (each for by_rank in outcomes for each in by_rank):
        assert outcome.endswith("Rank 2 raised ValueError: the first cause")


@pytest.mark.parametrize("in_vae", [False, True])
def test_ranks_that_all_fail_at_one_point_can_go_on(ranks, in_vae):
    assert ranks(3).run(fail_and_go_on, [0, 1, 2], in_vae) == [["the first cause", True]] * 3


@contextlib.contextmanager
def launched(tmp_path, *trouble, flags=()):
    words = [
        "run",
        "--sp-degree",
        "2",
        "--devices",
        "cpu",
        *flags,
        PROGRAMS / "ranks_in_trouble.py",
        *trouble,
    ]
    environment = {**os.environ, "TMPDIR": str(tmp_path), "WAN_SP_TIMEOUT": "3"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "wan_sp", *words], env=environment, **pipes) as launcher:
        try:
            pids = [next(int(x[4:]) for x in launcher.stdout if x.startswith("pid ")) for _ in range(2)]
            yield launcher, pids
        finally:
            launcher.kill()
    assert eventually(lambda: not any(map(is_alive, pids)))
    assert [x.name for x in tmp_path.iterdir() if x.name.startswith(("wan-sp", "torchelastic"))] == []


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        exhaustive("SIGKILL", ["rank 1 was killed by SIGKILL, most likely by the system for"]),
        exhaustive("raise", ["rank 1 raised ValueError: the first cause"]),
        exhaustive("spin", ["No rank has made progress for 3 s"]),
        exhaustive("SIGSTOP", ["rank 1 is stopped", "Rank 0 was last seen waiting for other"]),
        ("stray", ["No rank has made progress for 3 s", "Rank 0 was", "gather (", "Rank 1 was", "barrier ("]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_wan_sp_run_ends_ranks_that_are_stuck_and_says_why(tmp_path, trouble, said):
    with launched(tmp_path, trouble) as (launcher, _):
        errors = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 1
    for words in said:
        assert words in errors.rpartition("wan-sp: ")[2]


@slow
@pytest.mark.parametrize("trouble", [("rest", "8"), ("linger", "2")], ids=lambda x: x[0])
def test_a_script_may_rest_or_be_slow_to_exit_for_longer_than_the_timeout(tmp_path, trouble):
    with launched(tmp_path, *trouble) as (launcher, _):
        errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 0, errors


@pytest.mark.parametrize("flags", [[], exhaustive(["--standalone"])], ids=" ".join)
def test_wan_sp_run_keeps_to_loopback_and_its_ranks_end_when_it_is_killed(tmp_path, flags):
    with launched(tmp_path, "rest", "600", flags=flags) as (launcher, pids):
        assert listening([launcher.pid]) == listening(pids) == {"127.0.0.1"}
