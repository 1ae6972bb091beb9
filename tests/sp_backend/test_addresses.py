"""Which address the first host listens on. Names and interfaces are made up, and no socket is opened."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.launch.rendezvous import _address_here

NAMES = {"anna": ["127.0.1.1"], "anna.lan": ["2001:db8::1", "192.0.2.1"], "localhost": ["::1", "127.0.0.1"]}
INTERFACES = {"lo": ["127.0.0.1", "::1"], "eth0": ["2001:db8::1", "192.0.2.1"], "ib0": ["198.51.100.1"]}


@pytest.fixture
def running(monkeypatch):
    """The set of interfaces that are up."""

    def entries(addresses):
        return [
            SimpleNamespace(address=x, family=socket.AF_INET6 if ":" in x else socket.AF_INET)
            for x in addresses
        ]

    up = set(INTERFACES)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {name: entries(x) for name, x in INTERFACES.items()})
    monkeypatch.setattr(
        psutil, "net_if_stats", lambda: {x: SimpleNamespace(isup=x in up) for x in INTERFACES}
    )
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda x, *_, **__: [(0, 0, 0, "", (y, 0)) for y in NAMES.get(x, [x])]
    )
    return up


@pytest.mark.parametrize(
    ("first", "is_first", "local_addr", "interface", "expected"),
    [
        ("198.51.100.1", False, None, "", "198.51.100.1"),
        ("2001:db8::1", True, None, "", "2001:db8::1"),
        ("anna.lan", True, "198.51.100.1", "ib0", "192.0.2.1"),  # The others come by that name.
        ("anna", True, "198.51.100.1", "eth0", "198.51.100.1"),
        ("anna", False, None, "eth0,ib0", "192.0.2.1"),
        ("localhost", True, None, "eth0", "127.0.0.1"),
        ("127.0.0.1", True, None, "eth0", "127.0.0.1"),
        ("203.0.113.9", True, "192.0.2.1", "", "192.0.2.1"),  # A forwarded port.
        ("203.0.113.9", False, "192.0.2.1", "", None),
    ],
)
def test_the_address_follows_what_was_named(
    running, monkeypatch, first, is_first, local_addr, interface, expected
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    assert _address_here(first, is_first, local_addr) == expected


def test_a_name_that_means_loopback_here_takes_the_one_network_and_never_guesses(running):
    with pytest.raises(InputError, match=r"'anna'.*192.0.2.1, 198.51.100.1.*--local-addr"):
        _address_here("anna", True, None)
    running.remove("ib0")
    assert _address_here("anna", True, None) == "192.0.2.1"
