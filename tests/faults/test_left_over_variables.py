"""RANK and WORLD_SIZE are set, but no launcher has started the other ranks."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import wan_sp
from support.matrix import exhaustive
from support.processes import listening
from wan_sp.cli.main import main
from wan_sp.sp_backend.errors import InputError

PROGRAM = "import wan_sp; print(wan_sp.init_mesh(devices='cpu').sp.all_gather_object(7))"


@pytest.fixture
def variables():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def start(variables, rank):
    environment = {**os.environ, **variables, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(["timeout", "90", sys.executable, "-c", PROGRAM], env=environment, **pipes)


def notice_of(process):
    return next(line for line in process.stderr if "wan-sp is waiting" in line)


@pytest.mark.parametrize("rank", [0, exhaustive(1)])
def test_the_wait_is_explained_and_ctrl_c_ends_it(variables, rank):
    with start(variables, rank) as process:
        notice = notice_of(process)
        (python,) = psutil.Process(process.pid).children()
        assert listening([python.pid]) == ({"127.0.0.1"} if rank == 0 else set())
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]
    for words in (f"127.0.0.1:{variables['MASTER_PORT']}", f"RANK={rank} of WORLD_SIZE=2", "unset them"):
        assert words in notice


@pytest.mark.exhaustive
def test_a_peer_that_is_merely_late_still_joins(variables):
    with start(variables, 0) as first:
        notice_of(first)
        with start(variables, 1) as second:
            for process in (first, second):
                assert process.communicate()[0].endswith("[7, 7]\n")
                assert process.returncode == 0


@pytest.mark.parametrize(
    ("changes", "degree", "words"),
    [
        ({"MASTER_PORT": ""}, None, "MASTER_PORT='' is not valid"),
        ({"WORLD_SIZE": "two"}, None, "WORLD_SIZE='two' is not valid"),
        ({"RANK": "2"}, None, "RANK='2' is not valid"),
        ({}, 4, "does not divide the 2"),
    ],
    ids=str,
)
def test_variables_that_cannot_work_are_named_at_once(monkeypatch, variables, changes, degree, words):
    for name, value in (variables | changes).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=f"{words}.* unset them"):
        wan_sp.init_mesh(degree, devices="cpu")


@pytest.mark.parametrize("command", ["generate --model none --prompt none", "benchmark", "selftest"])
def test_a_command_that_starts_its_own_ranks_names_them(monkeypatch, tmp_path, capsys, variables, command):
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(command.split()) == 2
    assert "RANK, WORLD_SIZE and MASTER_ADDR are left over" in capsys.readouterr().err
