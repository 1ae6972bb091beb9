import json
import re
import shlex

import pytest

from wan_sp.cli.main import _parser, main
from wan_sp.pipelines.options import OPTION_NAMES, Options


def table(printed):
    """Its rows: GPUs, CFG parallel, placement, and the speed-up."""
    rows = re.findall(r"^ +(\d+) +(yes|no) +(\w+) .*? ([\d.]+)x ", printed, re.MULTILINE)
    return {
        (int(gpus), cfg_parallel): (placement, float(gain)) for gpus, cfg_parallel, placement, gain in rows
    }


def test_named_gpus_get_a_table_and_settings_that_generate_takes(capsys):
    assert main(["plan", "--model", "1.3B", "--cards", "3090,4090", "--link", "50"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("This is a prediction")
    assert "GPUs: assumed from their specifications" in printed
    assert "Link: 50 GB/s from each GPU, as given" in printed
    rows = table(printed)
    assert list(rows) == [(1, "no"), (2, "no"), (2, "yes")]
    assert rows[1, "no"][1] == 1
    assert 0.85 < rows[2, "yes"][1] < 1 < rows[2, "no"][1] < 1.6  # A half waits for the 3090.

    *_, keywords, flags = printed.splitlines()
    pasted = eval(f"Options({keywords})", {"Options": Options})
    args = _parser().parse_args(["generate", "--model", "m", "--prompt", "p", *shlex.split(flags)])
    typed = Options(**{name: value for name, value in vars(args).items() if name in OPTION_NAMES})
    assert json.dumps(pasted.as_config()) == json.dumps(typed.as_config())
    assert (pasted.sp_degree, pasted.devices, pasted.cfg_parallel) == (2, "cuda:1,cuda:0", False)
    assert pasted.device_speeds[0] == 1 > pasted.device_speeds[1]


def test_the_users_kernels_reach_the_baseline_and_the_settings(folder, capsys):
    words = "--cards 2x4090 --slots x16,x4 --weights fp8 --fp8-matmul --attention-backend sage --guidance 1"
    words += " --lora-rank 4 --lora-rank 8 --height 64 --width 64 --frames 5"
    assert main(["plan", "--model", str(folder()), *words.split(), "--comfyui"]) == 0
    printed = capsys.readouterr().out
    assert "SageAttention, fp8 matmul, LoRAs of rank 12" in printed
    assert "Link: 3 GB/s from each GPU, assumed for PCIe 4.0 x4" in printed
    assert "Stock ComfyUI on one 4090: " in printed
    assert "The lean block of scripts stands in for ComfyUI's block" in printed
    assert "Several GPUs would lose to one" in printed  # So small a video is all latency.
    assert "1.00x one GPU and 1.00x stock ComfyUI" in printed
    assert re.search("Wan SP Settings: sp_degree 1, .*fp8_matmul on, attention_backend sage\n$", printed)


def test_generate_takes_the_kernel_that_was_planned_with(folder, capsys):
    words = "--cards 4090 --attention-backend sage --guidance 1 --height 64 --width 64 --frames 5"
    assert main(["plan", "--model", str(folder()), *words.split()]) == 0
    flags = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (
        _parser().parse_args(["generate", "--model", "m", "--prompt", "p", *flags]).attention_backend
        == "sage"
    )


@pytest.mark.exhaustive
def test_without_gpus_this_machine_is_measured(folder, ranks, capsys):
    ranks(2)
    video = ["--height", "64", "--width", "64", "--frames", "5", "--guidance", "1"]
    assert main(["plan", "--model", str(folder()), *video, "--sp-degree", "2", "--devices", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "50 unguided steps" in printed
    assert "with float32 weights" in printed
    assert printed.count("measured on this machine") == 2
    assert list(table(printed)) == [(1, "no"), (2, "no")]
    assert "--devices cpu" in printed


def test_when_nothing_fits_the_table_shows_it(folder, capsys):
    assert main(["plan", "--model", str(folder()), "--cards", "100/2/500"]) == 2
    printed = capsys.readouterr()
    assert "does not fit" in printed.out
    assert "--sp-degree" not in printed.out
    assert re.fullmatch(r"wan-sp: The \w+ is predicted to lack .* GiB on these GPUs; try .*\n", printed.err)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--cards 8x4091", "The GPU '4091' is not known"),
        ("--cards ''", "The GPU '' is not known"),
        ("--cards 0x4090", "name 1 to 64"),
        ("--cards 40x4090,40x3090", "name 1 to 64"),
        ("--cards 165/24", "not three positive numbers"),
        ("--cards 0/24/1008", "not three positive numbers"),
        ("--cards 4090 --sp-degree 2", "leave them out with --cards"),
        ("--cards 4090 --link 0", "give its GB/s"),
        ("--cards 2x4090 --slots x16,x5", "give one of 1, 2, 4, 8, 16"),
        ("--cards 3x4090 --pcie 4,3", "does not describe the 3 in --cards"),
        ("--slots x16,x4", "add --cards"),
        ("--cards 4090 --fp8-matmul", "add --weights fp8"),
        ("--cards 4090,3090 --weights fp8 --fp8-matmul", "The 3090 has no fp8 matmul"),
        ("--cards 4090 --frames 80", "try 81"),
        ("--cards 4090 --height 500", "try 496"),
        ("--cards 4090 --frames 80001", "above the limit"),
        ("--cards 4090 --weights nvfp4", "use bf16, fp8"),
        ("--cards 4090 --model 1.4B", "did you mean"),
        ("--cards 4090 --model ./nowhere", "neither a folder nor a hub id"),
    ],
)
def test_bad_input_gets_one_sentence(words, message, capsys):
    assert main(["plan", "--model", "14B", *shlex.split(words)]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
