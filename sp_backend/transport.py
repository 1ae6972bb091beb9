"""Choose what carries tensors between ranks: NCCL, rings of shared memory, or gloo."""

import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from wan_sp.sp_backend.errors import InputError, check_choice
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.shm.rings import NoSharedMemoryError, Rings, SeveralHostsError
from wan_sp.sp_backend.shm.segment import is_windows, shared_folder
from wan_sp.sp_backend.torch_build import is_nccl_built
from wan_sp.sp_backend.torch_internals import set_backend_timeout

logger = logging.getLogger(__name__)

TRANSPORT_VARIABLE = "WAN_SP_TRANSPORT"

_AS_SEPARATE_HOSTS = {"NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0", "NCCL_IB_DISABLE": "1"}


def read_transport(device: torch.device) -> str:
    """Return the transport that `WAN_SP_TRANSPORT` asks for. Raises if this device cannot use it."""
    wanted = os.environ.get(TRANSPORT_VARIABLE, "").strip().lower() or "auto"
    check_choice(TRANSPORT_VARIABLE, wanted, ("auto", "nccl", "shm", "gloo"))
    if wanted == "nccl" and not has_nccl(device):
        raise InputError(
            f"{TRANSPORT_VARIABLE}=nccl needs ranks on GPUs and a PyTorch with NCCL, which Windows lacks; "
            "unset it."
        )
    return wanted


def has_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and is_nccl_built()


def nccl_gpu_id(device: torch.device) -> str | None:
    """Return a globally unique name for this rank's GPU, or None if NCCL is not to use it."""
    if read_transport(device) in ("shm", "gloo") or not has_nccl(device):
        return None
    return f"{socket.gethostname()}/{torch.cuda.get_device_properties(device).uuid}"


def prepare_nccl(gpus: Sequence[str | None], rank: int, transport: str) -> bool:
    """Set NCCL's environment, and return whether ranks on these GPUs use it. Call it before NCCL starts.

    NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over sockets,
    which exercises its streams and its order of calls, but is slow. So that is done only when asked for.
    """
    if None in gpus:
        return False
    if len(set(gpus)) == len(gpus):
        return True
    if transport == "nccl":
        os.environ.update(_AS_SEPARATE_HOSTS, NCCL_HOSTID=f"wan-sp-rank-{rank}")
    return transport == "nccl"


def nccl_options(device: torch.device, timeout: timedelta | None) -> dict[str, Any]:
    """Return `new_group`'s options for a high-priority NCCL stream, so that exchanges overlap attention.

    The group is bound to `device`. Otherwise torch, from 2.15, would choose a GPU by the rank's number.
    """
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    if timeout is not None:
        set_backend_timeout(options, timeout)  # torch warns if it differs from that of `new_group`.
    return {"backend": "nccl", "device_id": device, "pg_options": options}


def with_rings(group: Group, timeout: timedelta | None = None) -> Group:
    """Return the group on shared memory. Every rank must call this, and all raise if it cannot be had."""
    seconds = (timeout or dist.default_pg_timeout).total_seconds()
    rings = Rings(group.ranks, group.rank, group.device, group.all_gather_object, seconds)
    return replace(group, rings=rings)


def with_rings_if_possible(group: Group, timeout: timedelta | None) -> Group:
    """Return the group on shared memory, or else say why it stays on gloo."""
    try:
        return with_rings(group, timeout)
    except NoSharedMemoryError as error:
        is_expected = isinstance(error, SeveralHostsError) and read_transport(group.device) == "auto"
        if group.is_leader and not is_expected:
            logger.warning("Ranks %s use gloo, which is slower: %s.", list(group.ranks), without_rings(error))
        return group


def without_rings(error: NoSharedMemoryError) -> str:
    """Say why there is no shared memory, and what would help."""
    if isinstance(error, SeveralHostsError):
        return str(error)
    docker = f"make room in {shared_folder()} (in Docker, with --shm-size=1g)"
    return f"shared memory could not be had ({error}); {'enlarge the page file' if is_windows() else docker}"
