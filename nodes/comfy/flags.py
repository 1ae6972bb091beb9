"""The flags with which ComfyUI was started. This module can be imported before ComfyUI is."""

import importlib
import pickle

import torch


def pickled() -> bytes:
    """Return all the flags, for `import_comfyui`. They hold ComfyUI's classes, so they stay pickled."""
    from comfy.cli_args import args

    return pickle.dumps(dict(vars(args)))


def import_comfyui(flags: bytes | None, device: torch.device) -> None:
    """Import ComfyUI in a worker, to run on `device`. With no flags it takes its defaults."""
    from comfy.cli_args import args  # The other modules read it as they are imported.

    own = {"cpu": device.type == "cpu", "gpu_only": False, "highvram": False}  # We place the weights.
    vars(args).update(pickle.loads(flags) if flags else {}, **own)
    if device.type == "cuda":
        torch.cuda.set_device(device)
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
