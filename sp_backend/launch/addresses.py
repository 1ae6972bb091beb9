"""Choose the one address on which this host listens, and the interface that gloo and NCCL then use.

Left alone, torch's store listens on every interface. gloo and torchrun take the address of a host's own
name, which is often 127.0.1.1.
"""

import ipaddress
import os
import socket

import psutil

from wan_sp.sp_backend.errors import InputError

LOOPBACK = "127.0.0.1"


def own_address_for(host: str, local_addr: str | None = None) -> str | None:
    """Return the address of this machine that others mean by `host`, or None if that is another machine.

    Where its name means loopback to this machine alone, `local_addr` or `GLOO_SOCKET_IFNAME` decides. With
    neither, the result is that loopback address. Raises `OSError` if the name is not known.
    """
    found = _resolve(host)
    own = {address for addresses in _interfaces().values() for address in addresses}
    if public := [x for x in found if x in own and not is_loopback(x)]:
        return public[0]
    if not (loopback := [x for x in found if is_loopback(x)]):
        return None
    return loopback[0] if means_loopback(host) else chosen_address(local_addr) or loopback[0]


def chosen_address(local_addr: str | None = None) -> str | None:
    """Return the address that the user has chosen, by `--local-addr` or by gloo's interface, if any."""
    if local_addr:
        return _resolve(local_addr)[0]
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    return next(iter(_interfaces().get(named, ())), None)


def only_address(host: str) -> str:
    """Return this machine's address on its one network. With several, ask which one `host` stands for."""
    states = psutil.net_if_stats()
    running = (each for name, each in _interfaces().items() if each and name in states and states[name].isup)
    choices = [each[0] for each in running if not is_loopback(each[0])]
    if len(choices) > 1:
        raise InputError(
            f"The name {host!r} does not say on which of this host's networks to listen "
            f"({', '.join(choices)}); give the first host's address in its place, or add --local-addr here."
        )
    return choices[0] if choices else LOOPBACK


def interface_variables(address: str) -> dict[str, str]:
    """Return the variables that put gloo and NCCL on the interface with this address, if there is one."""
    for name, addresses in _interfaces().items():
        if address in addresses:
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}  # Or eth1 matches eth10.
    return {}


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def means_loopback(host: str) -> bool:
    """Whether a name or an address means loopback on every machine."""
    try:
        return is_loopback(host)
    except ValueError:
        return host == "localhost"


def endpoint(host: str, port: int) -> str:
    """Return `host:port`, with the brackets that an IPv6 address needs."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _resolve(host: str) -> list[str]:
    """Return the addresses of a name, those of IPv4 first."""
    found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    return sorted(found, key=lambda address: ":" in address)


def _interfaces() -> dict[str, list[str]]:
    """Return each interface's addresses, those of IPv4 first. IPv6's link-local ones are left out."""
    return {
        name: [x.address for x in entries if x.family == socket.AF_INET]
        + [x.address for x in entries if x.family == socket.AF_INET6 and not x.address.startswith("fe80")]
        for name, entries in psutil.net_if_addrs().items()
    }
