"""Join the default process group that RANK, WORLD_SIZE and MASTER_ADDR describe.

The variables may be left over from another run, and then no peer ever comes. So a wait is explained.
"""

import atexit
import logging
import os
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import suppress

import torch.distributed as dist

from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.health.parent import LAUNCHER_VARIABLE
from wan_sp.sp_backend.health.watchdog import process_group_timeout
from wan_sp.sp_backend.launch.addresses import chosen_address, endpoint, own_address_for
from wan_sp.sp_backend.launch.rendezvous import serve_store
from wan_sp.sp_backend.torch_build import avoid_libuv_store, check_gloo

__waits_for_peers__ = True  # See `heartbeat.waits_for_peers`.

logger = logging.getLogger(__name__)

IF_LEFT_OVER = "if RANK, WORLD_SIZE and MASTER_ADDR are left over from another run, unset them"

_NOTICE_SECONDS = 2.0
_TORCHRUN_NOTICE_SECONDS = 60.0  # Its peers are sure to have been started, and may be slow to import.
_POLL_SECONDS = 0.1


def read_variable(name: str, allowed: range) -> int:
    """Return the number in one of a launcher's environment variables."""
    text = os.environ.get(name, "").strip()
    if not (text.isdecimal() and int(text) in allowed):
        raise InputError(
            f"{name}={text!r} is not valid; set it to a number from {allowed[0]} to {allowed[-1]}, "
            f"or {IF_LEFT_OVER}."
        )
    return int(text)


def enter_world(size: int) -> None:
    """Make the default process group of `size` ranks, which lasts until exit.

    Another thread makes it, since torch's own wait says nothing and ignores Ctrl-C.
    """
    rank, port = read_variable("RANK", range(size)), read_variable("MASTER_PORT", range(2**16))
    peers = f"the other ranks at {os.environ['MASTER_ADDR']}:{port}, as RANK={rank} of WORLD_SIZE={size}"
    check_gloo()
    avoid_libuv_store()
    joined: Future[None] = Future()

    def join() -> None:
        try:
            _init_process_group(rank, size, port)
            joined.set_result(None)
        except Exception as error:  # noqa: BLE001 - the waiting thread raises it
            joined.set_exception(error)

    threading.Thread(target=join, daemon=True).start()
    patience = _TORCHRUN_NOTICE_SECONDS if dist.is_torchelastic_launched() else _NOTICE_SECONDS
    if wait([joined], patience).not_done:
        logger.warning("wan-sp is waiting for %s. Ctrl-C ends the wait; %s.", peers, IF_LEFT_OVER)
    while wait([joined], _POLL_SECONDS).not_done:  # On Windows, Ctrl-C does not end a wait.
        pass
    try:
        joined.result()
    except (dist.DistError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise WanSPError(f"This process could not join {peers} ({cause}); {IF_LEFT_OVER}.") from error
    atexit.register(_leave_world)


def _init_process_group(rank: int, size: int, port: int) -> None:
    timeout = process_group_timeout() if LAUNCHER_VARIABLE in os.environ else None
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # No launcher serves, so rank 0 does.
        host = os.environ["MASTER_ADDR"]
        here = None
        with suppress(OSError):  # A name that is not known yet is another machine's, and torch waits for it.
            here = own_address_for(host)
        if rank == 0 and not (here := here or chosen_address()):
            raise ValueError("MASTER_ADDR is not an address of rank 0's machine")
        server = serve_store(here, port, "set another MASTER_PORT") if here and rank == 0 else None
        dist.init_process_group("gloo", f"tcp://{endpoint(here or host, port)}", timeout, size, rank)
        del server  # The process group now holds it.
    elif attempt == "0" or os.environ.get("GROUP_WORLD_SIZE") != "1":  # Each host counts its own attempts.
        dist.init_process_group("gloo", timeout=timeout)
    else:  # torchrun's store still holds the addresses of the ranks that these replace.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"wan_sp/attempt/{attempt}", store)
        dist.init_process_group("gloo", timeout=timeout, store=store, rank=rank, world_size=size)


def _leave_world() -> None:
    """Destroy the default process group at exit, except after an uncaught exception: see `Mesh.close`."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
