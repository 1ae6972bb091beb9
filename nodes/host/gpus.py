"""Count and name the GPUs that the workers may use, and explain why there is only one.

On Windows, ComfyUI from 0.33 hides all GPUs but the first from its own process, unless the user has chosen
some. The workers may use those that it hides, but not those that the user has hidden.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence

import torch

from wan_sp.nodes.comfy.flags import device_flag
from wan_sp.sp_backend.hidden_gpus import VISIBILITY_VARIABLE, find_hidden_gpus, gpu_of

_NO_CHOICE_VARIABLE = "WAN_SP_STARTED_WITH_ALL_GPUS"
"""Set if ComfyUI was started on Windows without `CUDA_VISIBLE_DEVICES`."""


def _note_how_comfyui_started() -> None:
    """Record whether the user left `CUDA_VISIBLE_DEVICES` unset.

    The record is an environment variable because the Manager restarts ComfyUI with its present environment,
    in which ComfyUI's own setting would pass for the user's.
    """
    if sys.platform == "win32":
        import nt

        # `os.environ` is a copy of this dict, which keeps the variables that Python started with.
        if VISIBILITY_VARIABLE not in map(str.upper, nt.environ):
            os.environ[_NO_CHOICE_VARIABLE] = "1"


_note_how_comfyui_started()  # As the plugin loads: a restart may come before any prompt.


def _are_hidden_by_comfyui() -> bool:
    """Whether ComfyUI has limited itself to the first GPU without being asked to."""
    is_first_only = os.environ.get(VISIBILITY_VARIABLE) == "0"
    return _NO_CHOICE_VARIABLE in os.environ and is_first_only and device_flag() is None


def usable_count() -> int:
    """Return how many GPUs the workers may use. ComfyUI's own come first, then those that it hides."""
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return visible + (len(find_hidden_gpus().gpus) if _are_hidden_by_comfyui() else 0)


def _name_of(device: torch.device) -> str:
    if device.type != "cuda":
        return "CPU"
    return re.sub(r"^(NVIDIA )?(GeForce )?", "", gpu_of(device).name)


def summary_of(devices: Sequence[torch.device]) -> str:
    """Describe devices as in "2 x RTX 4090"."""
    return " + ".join(f"{count} x {name}" for name, count in Counter(map(_name_of, devices)).items())


def why_alone(device: torch.device) -> str:
    """Explain why a node has only this device, and what would give it more."""
    if not (usable := usable_count()):
        return "No GPU is visible, so one device does all the work."
    if device.type != "cuda":
        return "One CPU rank does all the work; to use GPUs, name them in devices in Wan SP Settings."
    only = f"Only one GPU ({_name_of(device)})"
    if usable > 1:
        return f"{only} is in use, of {usable}, as Wan SP Settings asks."
    hidden, failure = find_hidden_gpus()
    if failure and _are_hidden_by_comfyui():
        return (
            f"{only} is visible, and the search for others failed ({failure}); "
            "check that nvidia-smi works, and restart ComfyUI."
        )
    if not hidden:
        return f"{only} is visible, so one device does all the work."
    fact = f"{only} is visible, of this machine's {1 + len(hidden)}"
    if flag := device_flag():
        return f"{fact}, as {flag} asks; to use them all, start ComfyUI without it."
    setting = os.environ.get(VISIBILITY_VARIABLE)
    advice = f"{fact}, as {VISIBILITY_VARIABLE}={setting} asks; to use them all, start ComfyUI with it unset."
    if sys.platform == "win32" and setting == "0":  # The restart after wan-sp is installed has no record.
        return f"{advice} If you did not set it, it is left from a restart: close ComfyUI and start it again."
    return advice
