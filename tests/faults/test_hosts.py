"""Two hosts, which are network namespaces joined by a cable. Each one's own name means loopback to it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from support.models import assert_same, request
from support.processes import PROGRAMS, is_alive
from testbed.waiting import eventually

pytestmark = pytest.mark.exhaustive

NAMES, ADDRESSES = ("anna", "boris"), ("192.0.2.1", "192.0.2.2")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
RENDEZVOUS = {
    "static": lambda host, first: ["--node-rank", host, "--master-addr", first],
    "c10d": lambda host, first: ["--rdzv-backend", "c10d", "--rdzv-endpoint", first],
}


class Network:
    """Its namespaces need no privilege, and go with the processes in them."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.holders = stack, folder, []
        for host, name in enumerate(NAMES):
            names = folder / f"{name}.hosts"
            names.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {name}\n{ADDRESSES[1 - host]} {NAMES[1 - host]}\n"
            )
            unshare = [*self.enter(0), "unshare"] if host else ["unshare", "--map-root-user"]
            script = f'hostname {name} && mount --bind "$0" /etc/hosts && echo ready && exec cat'
            holder = self.start(*unshare, "--net", "--uts", "--mount", "sh", "-c", script, names)
            if not holder.stdout.readline():
                pytest.skip(f"needs namespaces: {holder.stderr.read()}")
            self.holders.append(holder.pid)
        try:
            self.ip(0, f"link add name cable0 type veth peer name cable1 netns {self.holders[1]}")
        except subprocess.CalledProcessError:
            pytest.skip("needs veth")
        for host, address in enumerate(ADDRESSES):
            self.ip(host, "link set lo up")
            self.ip(host, f"address add {address}/24 dev cable{host}")
            self.ip(host, f"link set cable{host} up")

    def enter(self, host):
        kinds = ["--user", "--preserve-credentials", "--net", "--uts", "--mount"]
        return ["nsenter", f"--target={self.holders[host]}", *kinds, f"--wd={self.folder}"]

    def ip(self, host, words):
        subprocess.run([*self.enter(host), "ip", *words.split()], check=True)

    def start(self, *words, **variables):
        environment = {**os.environ, "TMPDIR": str(self.folder), "WAN_SP_TIMEOUT": "50", **variables}
        process = subprocess.Popen(list(map(str, words)), stdin=subprocess.PIPE, env=environment, **PIPES)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def run(self, host, rendezvous, *words, first=ADDRESSES[0], **variables):
        flags = ["--nnodes", 2, "--devices", "cpu", *RENDEZVOUS[rendezvous](host, first)]
        return self.start(
            *self.enter(host), sys.executable, "-m", "wan_sp", "run", *flags, *words, **variables
        )

    def run_resting(self, rendezvous):
        """Rank 0 waits for rank 1. Gives each host's launcher, and the process of its rank."""
        launchers = [
            self.run(host, rendezvous, PROGRAMS / "ranks_in_trouble.py", "rest", 600) for host in (0, 1)
        ]
        return launchers, [
            next(int(x[4:]) for x in launcher.stdout if x.startswith("pid ")) for launcher in launchers
        ]


@pytest.fixture
def network(tmp_path):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs util-linux and iproute2")
    with contextlib.ExitStack() as stack:
        yield Network(stack, tmp_path)


def last_words(launcher, status=1):
    errors = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == status, errors
    return errors.rpartition("wan-sp: ")[2]


@pytest.mark.parametrize(
    ("rendezvous", "first", "ranks"), [("static", NAMES[0], (1, 2)), ("c10d", ADDRESSES[0], (1, 1))]
)
def test_ranks_on_two_hosts_make_the_stock_video(network, folder, stock, tmp_path, rendezvous, first, ranks):
    script = [PROGRAMS / "on_every_rank.py", folder(), tmp_path]
    launchers = [
        network.run(host, rendezvous, "--nproc-per-node", ranks[host], *script, first=first)
        for host in (1, 0)
    ]
    for launcher in launchers:
        last_words(launcher, status=0)

    saved = [torch.load(tmp_path / f"{rank}.pt") for rank in range(sum(ranks))]
    pipe = stock()
    torch.set_rng_state(saved[0]["state"])
    expected = pipe(**request(generator=None)).frames
    for result in saved:
        assert_same(result["frames"], expected)


def listening_on(network, host):
    """The addresses on which anything listens in a host's namespace."""
    table = subprocess.run([*network.enter(host), "ss", "-Hltun"], check=True, **PIPES).stdout
    return {line.split()[4].rpartition(":")[0] for line in table.splitlines()}


@pytest.mark.parametrize(
    ("rendezvous", "first", "flags"),
    [("static", NAMES[0], []), ("c10d", ADDRESSES[0], []), ("c10d", NAMES[0], ["--max-restarts", 1])],
    ids=["static", "c10d", "elastic"],
)
def test_hosts_listen_on_the_chosen_interface_alone_and_unpickle_nothing(
    network, tmp_path, rendezvous, first, flags
):
    script = [*flags, PROGRAMS / "ranks_in_trouble.py", "rest", 600]
    launchers = [
        network.run(x, rendezvous, *script, first=first, UNPICKLED=str(tmp_path / "log")) for x in (0, 1)
    ]
    for launcher in launchers:
        next(x for x in launcher.stdout if x.startswith("pid "))
    assert [listening_on(network, host) for host in (0, 1)] == [{address} for address in ADDRESSES]
    modules = set((tmp_path / "log").read_text().split()) if (tmp_path / "log").exists() else set()
    torchruns_own = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
    assert modules - {"datetime"} == ({torchruns_own} if flags else set())


def test_an_interface_that_the_user_named_is_kept(network, tmp_path):
    script = ["--no-python", "printenv", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
    launchers = [
        network.run(0, "c10d", *script, first=NAMES[0]),
        network.run(1, "c10d", *script, first=NAMES[0], GLOO_SOCKET_IFNAME="mine"),
    ]
    said = [launcher.communicate(timeout=120)[0].split() for launcher in launchers]
    assert said == [["cable0", "=cable0"], ["mine", "=cable1"]]


@pytest.mark.parametrize(
    ("rendezvous", "host", "victim", "sent", "said"),
    [
        ("static", 1, "rank", signal.SIGKILL, "On boris (192.0.2.2): rank 1 was killed by SIGKILL"),
        ("c10d", 0, "rank", signal.SIGKILL, "On anna (192.0.2.1): rank 0 was killed by SIGKILL"),
        ("static", 1, "launcher", signal.SIGINT, "On boris (192.0.2.2): The run was interrupted by SIGINT"),
    ],
    ids=lambda x: str(x)[:8],
)
def test_an_end_on_one_host_is_named_on_both(network, rendezvous, host, victim, sent, said):
    launchers, pids = network.run_resting(rendezvous)
    os.kill(pids[host] if victim == "rank" else launchers[host].pid, sent)
    assert said in last_words(launchers[1 - host])
    assert said in last_words(launchers[host], 1 if victim == "rank" else 128 + sent)
    assert not any(map(is_alive, pids))


def test_the_first_launcher_is_killed(network):
    launchers, pids = network.run_resting("static")
    launchers[0].kill()
    assert "The run has gone from the first host, 192.0.2.1" in last_words(launchers[1])
    assert eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("rendezvous", RENDEZVOUS)
def test_a_cut_cable_ends_the_run_on_both_hosts(network, tmp_path, rendezvous):
    launchers, pids = network.run_resting(rendezvous)
    network.ip(1, "link set cable1 down")
    assert "The host boris (192.0.2.2) has not answered for 5 s" in last_words(launchers[0])
    assert "The first host, 192.0.2.1, has not answered for 5 s" in last_words(launchers[1])
    assert not any(map(is_alive, pids))
    assert list(tmp_path.glob("wan-sp-*")) == []


@pytest.mark.parametrize(
    ("host", "said"), [(0, "Only 1 of 2 hosts came in 1 s"), (1, "did not answer on port 29500 in 1 s")]
)
def test_a_host_that_is_left_alone_says_so(network, host, said):
    assert said in last_words(network.run(host, "static", "--rdzv-conf", "timeout=1", __file__))
