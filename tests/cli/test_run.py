import os
import shutil
import socket
import sys

import pytest
import torch

from support.matrix import exhaustive
from support.models import assert_same, request
from support.processes import PROGRAMS, python
from wan_sp.cli.main import main


def test_unseeded_ranks_make_one_video_and_the_script_gets_its_arguments(folder, stock, tmp_path):
    words = ["--", "--sp-degree", "a b; $HOME", "$$5", "${local_rank}", "$local_rank", "$", "", "--"]
    script = [shutil.copy(PROGRAMS / "on_every_rank.py", tmp_path / "$$.py"), folder(), tmp_path, *words]
    python("-m", "wan_sp", "run", "--sp-degree", 2, "--devices", "cpu", *script, cwd=tmp_path)

    saved = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    assert not torch.equal(saved[0]["state"], saved[1]["state"])
    pipe = stock()
    torch.set_rng_state(saved[0]["state"])
    expected = pipe(**request(generator=None)).frames
    for result in saved:
        assert_same(result["frames"], expected)
        assert result["words"] == words


@pytest.mark.parametrize("way", ["--no-python", exhaustive("--run-path"), exhaustive("-m"), exhaustive("--")])
def test_each_way_to_start_a_script_passes_its_arguments_as_typed(tmp_path, way):
    script, words = tmp_path / "a$$b.py", ["--", "$$5", "${local_rank}", "", "-m", "--help"]
    script.write_text(f"#!{sys.executable}\nimport sys; print(sys.argv[1:])")
    script.chmod(0o755)
    name = script.stem if way == "-m" else script
    done = python("-m", "wan_sp", "run", "--devices", "cpu", way, name, *words, cwd=tmp_path)
    assert done.stdout == f"{words}\n"


@pytest.mark.exhaustive
@pytest.mark.parametrize("script", [["script.py"], ["-m", "script"]], ids=" ".join)
def test_flags_for_several_hosts_pass_through_and_a_failure_comes_back(tmp_path, script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "beside.py").write_text("import os; print(os.environ['MASTER_PORT'])")
    (tmp_path / "script.py").write_text("import beside\nif __name__ == '__main__': exit(7)")
    flags = ["--nnodes", 1, "--node-rank", 0, "--master-addr", "127.0.0.1", "--master-port", port]
    done = python("-m", "wan_sp", "run", "--devices", "cpu", *flags, *script, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout.split()) == (7, [str(port)])
    assert "rank 0 ended with status 7" in done.stderr


@pytest.mark.exhaustive
def test_the_fixed_port_of_an_older_torchrun_is_not_taken_for_a_choice(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        program = f"""
from torch.distributed import run
from wan_sp.cli.main import main
parser = run.get_args_parser()
parser.set_defaults(master_port={taken.getsockname()[1]})
run.get_args_parser = lambda: parser
exit(main(["run", "--devices", "cpu", "--no-python", "true"]))
"""
        python("-c", program, cwd=tmp_path)


@pytest.mark.exhaustive
def test_a_clone_that_is_not_installed_gives_its_ranks_its_own_code(tmp_path):
    root, clone = PROGRAMS.parents[1], tmp_path / "wan-sp"
    for name in ("cli", "media", "models", "sp_backend", "tools"):
        shutil.copytree(root / name, clone / name)
    for file in root.glob("__*__.py"):
        shutil.copy(file, clone)
    (tmp_path / "script.py").write_text("import wan_sp; print(wan_sp.__file__)")
    done = python(clone, "run", "--devices", "cpu", "script.py", cwd=tmp_path)
    assert done.stdout.strip() == str(clone / "__init__.py")


@pytest.mark.exhaustive
def test_ranks_that_were_started_again_find_each_other(tmp_path):
    script = """
import os, time, wan_sp
attempt, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
time.sleep(2 * (attempt == rank + 1))  # Each in turn is late, and its old address is in the store.
wan_sp.init_mesh().sp.barrier()
print(attempt, end="", flush=True)
exit(attempt < 2)
"""
    (tmp_path / "script.py").write_text(script)
    flags = ["--sp-degree", 2, "--devices", "cpu", "--max-restarts", 2]
    assert python("-m", "wan_sp", "run", *flags, "script.py", cwd=tmp_path).stdout.endswith("22")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sp-degree 2 missing.py", "'missing.py' does not exist"),
        (f"--sp-degre 2 {__file__}", "did you mean '--sp-degree'"),
        (f"--sp-degree 3 --nnodes 2 {__file__}", "does not fit --nnodes 2"),
        (f"--nnodes 2 --node-rank 2 {__file__}", "number the hosts from 0 to 1"),
        (f"--nnodes 2 --rdzv-endpoint anna:port {__file__}", "flags for several hosts are not valid"),
        (f"--nnodes 0 {__file__}", "--nnodes 0 is not valid"),
        (f"--sp-degree 99 --devices cuda {__file__}", "PyTorch sees"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_input_gets_one_sentence(capsys, monkeypatch, words, message):
    monkeypatch.setattr("os.environ", dict(os.environ))
    assert main(["run", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
