"""The rendezvous of a run's launchers, at a store that listens on one address of the first host."""

import contextlib
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.launch.addresses import (
    chosen_address,
    is_loopback,
    means_loopback,
    only_address,
    own_address_for,
)

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 5
_STORE_SECONDS = 60  # It looks up the name of each client, which may be slow.


class Rendezvous(NamedTuple):
    store: "dist.Store"
    """On the first host, this is the server, which runs for as long as it is referenced."""
    number: int
    """This host's number: 1 for the first host, then in order of arrival."""
    address: str
    """This host's address, as the others reach it."""
    store_address: str
    """The address at which this host has reached the store."""

    @property
    def is_first(self) -> bool:
        return self.number == 1

    def name_of(self, number: int) -> str:
        return self.store.get(f"name/{number}").decode()


def serve_store(address: str, port: int, remedy: str = "name none, to get a free one") -> "dist.TCPStore":
    """Open a store on one address. torch then shares it, where its own would listen on every interface."""
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"The port {port} cannot be used at {address} ({error}); {remedy}.") from error
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def join_rendezvous(
    first: str,
    port: int,
    is_first: bool | None,
    hosts: int,
    run: str,
    seconds: float,
    local_addr: str | None,
    report: Callable[[str], None],
) -> Rendezvous:
    """Wait until `hosts` launchers have joined. If `is_first` is None, the host with that address serves."""
    give_up, server, here = time.monotonic() + seconds, None, None
    while True:
        try:
            here = here or _address_here(first, bool(is_first), local_addr)
            if here and server is None and is_first is not False:
                # Where no host was named, another launcher on this machine may have been quicker.
                with contextlib.nullcontext() if is_first else contextlib.suppress(InputError):
                    server = serve_store(here, port, "name another, on every host")
                    report(f"Listening on {here} only.")
            with socket.create_connection((here or first, port), _CONNECT_SECONDS) as probe:
                own, theirs = probe.getsockname()[0], probe.getpeername()[0]
            break
        except OSError as error:
            if time.monotonic() > give_up:
                raise WanSPError(
                    f"The first host, {first}, did not answer on port {port} in {seconds:g} s ({error}); "
                    "start the run there too, and check the address that it listens on, and the firewall."
                ) from error
            time.sleep(_POLL_SECONDS)

    try:
        link = server or dist.TCPStore(theirs, port, timeout=timedelta(seconds=_STORE_SECONDS))
        store = dist.PrefixStore(f"wan_sp/hosts/{run}", link)
        number = 1 if server else 1 + store.add("numbers", 1)
        store.set(f"name/{number}", socket.gethostname() + f" ({own})" * (not is_loopback(own)))
        store.add("count", 1)
        while (count := store.add("count", 0)) < hosts:
            if time.monotonic() > give_up:
                raise WanSPError(
                    f"Only {count} of {hosts} hosts came in {seconds:g} s; start `wan-sp run` on each, "
                    "with the same address, port and --rdzv-id."
                )
            time.sleep(_POLL_SECONDS)
    except dist.DistError as error:
        raise WanSPError(
            f"The first host, {first}, hung up on port {port} before all had come; see what it printed."
        ) from error
    return Rendezvous(store, number, own, theirs)


def _address_here(first: str, is_first: bool, local_addr: str | None) -> str | None:
    """Return the address at which the store listens, if that is on this machine."""
    address = own_address_for(first, local_addr)
    if address is None and not is_first:
        return None
    if address and (means_loopback(first) or not is_loopback(address)):
        return address
    return chosen_address(local_addr) or only_address(first)  # The others know this machine better.
