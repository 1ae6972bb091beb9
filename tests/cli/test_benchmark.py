"""The benchmark, on a miniature size. Nothing here depends on how long anything takes."""

import dataclasses
from functools import partial

import pytest
import torch
from diffusers import WanTransformer3DModel

from support import models
from support.processes import children, python
from support.variants import attend_locally
from support.variants import run_out_on_the_first_rank as run_out
from wan_sp.cli.main import main
from wan_sp.models.catalog import SIZES, ModelSize
from wan_sp.sp_backend.group import Group
from wan_sp.tools.measure import benchmark
from wan_sp.tools.measure import case as cases
from wan_sp.tools.measure.case import Case

CPU = torch.device("cpu")
STOCK, THEIRS = "stock diffusers, one rank", "diffusers context parallel"
NARROW = {"num_attention_heads": 4, "attention_head_dim": 16, "ffn_dim": 32, "num_layers": 3, "text_dim": 8}
VAES = {name: {"base_dim": 4, "num_res_blocks": 1, **config} for name, config in models.VAES.items()}
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture
def measure(ranks, monkeypatch, capsys):
    """`measure(degree, words)`: the status, the heading, and the table's cells by work and variant."""
    sizes = {
        "1.3B": ModelSize(NARROW, 64, 64, 5),
        "5B": ModelSize(NARROW, 64, 64, 5, 16, timestep_per_token=True),
    }
    monkeypatch.setattr(cases, "SIZES", sizes)
    monkeypatch.setattr(
        ModelSize, "vae", property(lambda size: VAES["2.2" if size.spatial_stride == 16 else "2.1"])
    )
    monkeypatch.setattr(benchmark, "REPEATS", 2)

    def run(degree, words="", devices="cpu"):
        ranks(degree, devices)
        status = main(["benchmark", "--sp-degree", str(degree), "--devices", devices, *words.split()])
        return status, *parse(capsys.readouterr().out)

    return run


def parse(printed):
    heading, lines = printed.split("\n\n")
    columns, rule, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines.splitlines())
    assert len(rule) == len(columns)
    return heading, {tuple(row[:2]): dict(zip(columns, row, strict=True)) for row in rows}


def errors(rows):
    return {key: float(row["Error against stock"]) for key, row in rows.items() if key[1] != STOCK}


def test_every_variant_is_timed_and_gives_the_stock_result(measure):
    status, heading, rows = measure(2, "--blocks 2 --height 32 --width 64 --frames 9")
    assert status == 0
    for fact in ("2 x CPU", "gloo", f"torch {torch.__version__[:4]}", "2 of its 3 blocks", "(24 tokens)"):
        assert fact in heading
    found = errors(rows)
    assert 1e-3 < found.pop(("Forward", "wan-sp, fp8 exchange")) < 0.1
    assert found.keys() == {
        ("Forward", THEIRS),
        ("Forward", "wan-sp"),
        ("Guided step", "wan-sp, CFG parallel"),
        ("VAE decode", "wan-sp"),
    }
    assert max(found.values()) < 1e-4
    assert all(row["Speed-up"].endswith("x") for row in rows.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["1.3B", "5B"])
def test_four_ranks_in_bf16_keep_within_what_gpus_are_allowed(measure, monkeypatch, model):
    of = Case.of
    monkeypatch.setattr(Case, "of", lambda *x, **y: dataclasses.replace(of(*x, **y), dtype=torch.bfloat16))
    monkeypatch.setitem(benchmark._TOLERANCES, "cpu", benchmark._TOLERANCES["cuda"])
    status, heading, rows = measure(4, f"--model {model}")
    assert (status, len(errors(rows))) == (0, 5)
    assert "bfloat16" in heading


@pytest.mark.exhaustive
def test_what_diffusers_cannot_divide_is_a_row_that_says_why(measure):
    status, _, rows = measure(3, "--model 5b --height 32 --width 96")
    assert status == 0
    assert rows.pop(("Forward", THEIRS))["Seconds"] == "did not run: 4 heads do not divide among 3 ranks"
    assert {work for work, _ in rows} == {"Forward", "VAE decode"}
    assert errors(rows)["Forward", "wan-sp"] < 1e-4


@pytest.mark.parametrize(
    ("ranks", "is_staged", "reason"),
    [(1, False, "two ranks"), (4, False, "6 tokens do not divide"), (2, True, "needs NCCL")],
)
def test_its_other_obstacles_are_known_beforehand(ranks, is_staged, reason):
    case = Case.of("1.3B", CPU, height=16, width=48, frames=5)
    assert reason in benchmark.obstacle_to_theirs(case, ranks, is_staged)


def with_forwards(monkeypatch, change):
    """Only the race of one forward, with other variants."""
    events = benchmark.workloads

    def changed(*arguments):
        forward = events(*arguments)[0]
        return [forward._replace(variants=change(*forward.variants))]

    monkeypatch.setattr(benchmark, "workloads", changed)


def built_by(variant, build):
    """The variant with another way to set up its model."""
    case = variant.set_up.build.args[1]
    return variant._replace(
        set_up=dataclasses.replace(variant.set_up, build=partial(benchmark.on_transformer, build, case))
    )


def test_ranks_that_keep_to_their_own_tokens_are_caught(measure, monkeypatch):
    with_forwards(monkeypatch, lambda stock, theirs, ours, fp8: [stock, built_by(fp8, attend_locally)])
    status, _, rows = measure(2)
    assert status == 1
    assert rows["Forward", "wan-sp, fp8 exchange"]["Error against stock"].endswith("WRONG")


@pytest.mark.exhaustive
def test_the_others_go_on_when_one_runs_out_of_memory(measure, monkeypatch):
    with_forwards(
        monkeypatch,
        lambda stock, theirs, ours, fp8: [
            built_by(stock, run_out),
            theirs,
            built_by(ours, run_out),
        ],
    )
    status, _, rows = measure(2)
    assert status == 0
    for name in (STOCK, "wan-sp"):
        assert rows["Forward", name]["Seconds"] == "did not run: out of memory on rank 0"
    survivor = rows["Forward", THEIRS]
    assert float(survivor["Seconds"]) >= 0
    assert (survivor["Speed-up"], survivor["Error against stock"]) == ("", "not checked")


@pytest.mark.parametrize(("name", "tokens"), [("1.3B", 32_760), ("5B", 27_280), ("14B", 75_600)])
def test_on_gpus_the_video_is_the_models_own(name, tokens):
    case = Case.of(name, torch.device("cuda:0"))
    assert (case.tokens, case.dtype, case.transformer["num_layers"]) == (tokens, torch.bfloat16, 4)
    assert case.transformer["num_attention_heads"] == SIZES[name].config.get("num_attention_heads", 40)


def test_weights_have_the_dtypes_that_diffusers_would_load(tmp_path):
    ours = cases.random_model(WanTransformer3DModel, NARROW, torch.bfloat16, Group(CPU))
    ours.save_pretrained(tmp_path)
    loaded = WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert [x.dtype for x in ours.parameters()] == [x.dtype for x in loaded.parameters()]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model 13B", "did you mean '1.3B'"),
        ("--blocks 31", "has 30 blocks"),
        ("--model 5B --height 720", "not a multiple of 32; try 704"),
        ("--frames 80", "try 81"),
        ("--frames 8001", "above the limit"),
    ],
)
def test_bad_input_gets_one_sentence_and_starts_nothing(capsys, words, message):
    before = children()
    assert main(["benchmark", "--devices", "cpu", *words.split()]) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert (printed.out, children()) == ("", before)


@pytest.mark.exhaustive
def test_the_command_runs_at_a_real_width(tmp_path):
    words = "benchmark --sp-degree 2 --devices cpu --blocks 1 --height 16 --width 32 --frames 1"
    done = python("-m", "wan_sp", *words.split(), cwd=tmp_path)
    heading, rows = parse(done.stdout)
    assert "Warning" not in done.stderr
    assert "Wan 1.3B, 1 of its 30 blocks" in heading
    assert len(errors(rows)) == 5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "devices", ["cuda:0", "cuda:0,cuda:0", pytest.param("cuda:0,cuda:1", marks=two_gpus)]
)
def test_on_gpus_results_hold_in_bf16_and_memory_is_reported(measure, devices):
    status, heading, rows = measure(devices.count("cuda"), devices=devices)
    assert status == 0
    assert torch.cuda.get_device_name(0) in heading
    if devices != "cuda:0,cuda:1":
        assert rows.pop(("Forward", THEIRS))["Seconds"].startswith("did not run")
    assert max(errors(rows).values()) < 0.1
    assert all(row["Peak GiB"] for row in rows.values())
