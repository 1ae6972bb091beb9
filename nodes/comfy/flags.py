"""The flags with which ComfyUI was started. This module can be imported before ComfyUI is."""

import importlib
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from wan_sp.sp_backend.deferred_imports import deferring

_A_WORKERS_OWN = ("cpu", "gpu_only", "highvram")
"""A worker has its own device, and we place the weights."""
_NOT_FOR_A_FORWARD = ("transformers", "scipy")
"""The libraries of tokenizers, samplers and other models, which would take a fifth of a worker's start."""


def pickled() -> bytes:
    """Return all the flags, for `import_comfyui`. They hold ComfyUI's classes, so they stay pickled."""
    from comfy.cli_args import args

    return pickle.dumps(dict(vars(args)))


def shared_flags() -> dict[str, Any]:
    """Return the flags that a worker has as ComfyUI's process does. Nodes may change them."""
    from comfy.cli_args import args

    return {name: x for name, x in vars(args).items() if name not in _A_WORKERS_OWN}


def set_flags(flags: Mapping[str, Any]) -> None:
    from comfy.cli_args import args

    vars(args).update(flags)


def import_comfyui(flags: bytes | None, device: torch.device) -> None:
    """Import ComfyUI in a worker, to run on `device`. With no flags it takes its defaults."""
    from comfy.cli_args import args  # The other modules read it as they are imported.

    own = dict.fromkeys(_A_WORKERS_OWN, False) | {"cpu": device.type == "cpu"}
    vars(args).update(pickle.loads(flags) if flags else {}, **own)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with deferring(_NOT_FOR_A_FORWARD, "comfy."):
        importlib.import_module("comfy.sd")  # It imports every model.


def device_flag() -> str | None:
    """Return the flag with which the user has chosen ComfyUI's GPUs, if any."""
    from comfy.cli_args import args

    given = (name for name in ("cuda_device", "default_device") if getattr(args, name, None) is not None)
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def reserved_bytes() -> int:
    """Return how much of each GPU the user keeps for other programs."""
    from comfy.cli_args import args

    return int((args.reserve_vram or 0) * 2**30)
