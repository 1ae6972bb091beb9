"""A failure to print costs no result."""

import os
import subprocess
import sys

import av
import pytest

from support.matrix import exhaustive
from support.training import write_clips, write_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")

FAULTS = {
    "reader left": ">&0 2>&0",
    "full disk": ">/dev/full 2>/dev/full",
    "closed": "<&- >&- 2>&-",
    "full stdout": ">/dev/full",
    "cp1252": "",
}


def run(fault, *words, cwd):
    """Run Python with streams that fail. Its standard input is a pipe whose reader has left."""
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'exec "$@" {FAULTS[fault]}', "sh", sys.executable, *map(str, words)]
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252", "PYTHONUNBUFFERED": ""}
    with os.fdopen(writer) as broken:
        options = {"stdin": broken, "capture_output": True, "encoding": "cp1252", "timeout": 300}
        done = subprocess.run(command, cwd=cwd, env=environment, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done


def frames_of(file):
    with av.open(file) as container:
        return sum(1 for _ in container.decode(video=0))


@pytest.mark.parametrize(
    ("fault", "degree"),
    [("reader left", 1), *(exhaustive(fault, 2) for fault in FAULTS)],
)
def test_generate_writes_its_video_and_its_trace(folder, tmp_path, fault, degree):
    words = ["--model", folder(), "--prompt", "a heron", "--output", "鷺.mp4", "--profile", "--steps", 2]
    words += ["--height", 48, "--width", 80, "--frames", 9, "--devices", "cpu", "--sp-degree", degree]
    run(fault, "-m", "wan_sp", "generate", *words, cwd=tmp_path)
    assert frames_of(tmp_path / "鷺.mp4") == 9
    assert (tmp_path / "鷺.trace.json").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["reader left", "closed"])
def test_train_writes_its_lora_on_several_ranks(folder, tmp_path, fault):
    write_clips(tmp_path / "clips")
    config = write_config(tmp_path, folder(), "鷺")
    run(fault, "-m", "wan_sp", "train", config, "--sp-degree", 2, "--devices", "cpu", cwd=tmp_path)
    assert (tmp_path / "鷺/lora.safetensors").exists()


PRINTS = """
import pathlib, sys, tqdm
for stream in (sys.stdout, sys.stderr):
    for _ in tqdm.trange(3, file=stream):
        print("鷺" * 5000, file=stream, flush=True)
pathlib.Path("result").write_text("whole")
"""


@pytest.mark.parametrize("fault", ["full disk", *map(exhaustive, ["reader left", "closed", "cp1252"])])
def test_a_script_under_wan_sp_run_goes_on(tmp_path, fault):
    (tmp_path / "script.py").write_text(PRINTS, encoding="utf-8")
    run(fault, "-m", "wan_sp", "run", "--devices", "cpu", "script.py", cwd=tmp_path)
    assert (tmp_path / "result").read_text() == "whole"


@pytest.mark.parametrize("fault", ["closed", *map(exhaustive, ["reader left", "full disk", "cp1252"])])
def test_workers_that_print_go_on(tmp_path, fault):
    program = f"""
from support.ranks import Ranks, execute
from wan_sp.sp_backend.devices import CPU
(one := Ranks([CPU])).pool.submit(execute, {PRINTS!r}).result()
"""
    run(fault, "-c", program, cwd=tmp_path)
    assert (tmp_path / "result").read_text() == "whole"


@pytest.mark.parametrize("fault", FAULTS)
def test_what_can_still_be_shown_is_shown(tmp_path, fault):
    program = """
import os
from wan_sp.sp_backend.safe_stdio import protect_streams
protect_streams()
with open("result", "w") as result:
    print("héron 鷺")
    print("seed 7")
    assert result.fileno() > 2  # Native code prints by these numbers.
"""
    done, text = run(fault, "-c", program, cwd=tmp_path), "héron \\u9dfa\nseed 7\n"
    notice = "wan-sp: standard output failed (No space left on device); it goes on here.\n"
    expected = {"cp1252": (text, ""), "full stdout": ("", notice + text)}
    assert (done.stdout, done.stderr) == expected.get(fault, ("", ""))
