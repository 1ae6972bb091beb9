"""Show each rank only its own GPU, on Windows and wherever PyTorch has no NCCL that would use the others.

On Windows, copies from the host can fail in a process that has initialized several GPUs. A rank that is
confined like this knows its GPU as cuda:0, while options and messages keep the numbers of its parent.
The GPU may be one that the parent does not see: `hidden_gpus` numbers those.
"""

import os
import sys

import torch

from wan_sp.sp_backend.devices import Devices, resolve_devices
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.hidden_gpus import VISIBILITY_VARIABLE, gpu_of
from wan_sp.sp_backend.torch_build import is_nccl_built

OWN_GPU_VARIABLE = "WAN_SP_OWN_GPU"
"""Set in a confined rank: its parent's number for its GPU, a slash, and how many GPUs the parent sees."""

_ONLY_GPU = torch.device("cuda", 0)
_HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", VISIBILITY_VARIABLE)  # HIP reads the first that is set.


def confining_variables(device: torch.device) -> dict[str, str]:
    """Return the variables that confine a new process to `device`, or none if it is not to be confined."""
    if device.type != "cuda" or (is_nccl_built() and sys.platform != "win32"):
        return {}
    own = {OWN_GPU_VARIABLE: f"{device.index}/{torch.cuda.device_count()}"}
    if not torch.version.hip:
        # Not by number: a plugin may have changed the list or the order since CUDA read them here.
        return own | {VISIBILITY_VARIABLE: f"GPU-{gpu_of(device).uuid}"}
    listed = next(filter(None, map(os.environ.get, _HIP_VARIABLES)), None)
    number = listed.split(",")[device.index].strip() if listed else str(device.index)
    return own | dict.fromkeys(_HIP_VARIABLES, number)


def to_parents(device: torch.device) -> torch.device:
    """Return the parent's name for a device of this process."""
    confinement = _confinement()
    return confinement[0] if confinement and device == _ONLY_GPU else device


def from_parents(device: torch.device) -> torch.device:
    """Return this process's name for a device of the parent. In a confined rank, any GPU means its own."""
    return _ONLY_GPU if _confinement() and device.type == "cuda" and device.index is not None else device


def device_of_rank(rank: int, ranks: int, devices: Devices | None) -> torch.device:
    """Return the device of this process, which is one of the `ranks` that a launcher has started here."""
    own, gpus = _confinement() or (None, None)
    device = resolve_devices(ranks, devices, gpus)[rank]
    if own and device.type == "cuda" and device != own:
        raise InputError(
            f"devices={devices!r} puts local rank {rank} on {device}, but it was started on {own} and sees "
            "no other GPU; name the devices with `wan-sp run --devices` instead."
        )
    return from_parents(device)


def _confinement() -> tuple[torch.device, int] | None:
    index, _, gpus = os.environ.get(OWN_GPU_VARIABLE, "").partition("/")
    return (torch.device("cuda", int(index)), int(gpus)) if gpus else None
