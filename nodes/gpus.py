"""Name the GPUs that the workers use, and explain why there is only one."""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence

import torch


def _name_of(device: torch.device) -> str:
    if device.type != "cuda":
        return "CPU"
    return re.sub(r"^(NVIDIA )?(GeForce )?", "", torch.cuda.get_device_name(device))


def summary_of(devices: Sequence[torch.device]) -> str:
    """Describe devices as in "2 x RTX 4090"."""
    return " + ".join(f"{count} x {name}" for name, count in Counter(map(_name_of, devices)).items())


def why_alone(device: torch.device) -> str:
    """Explain why a node has only this device, and what would give it more."""
    visible = torch.cuda.device_count()
    if visible > 1 and device.type == "cuda":
        return f"Only one GPU ({_name_of(device)}) is in use, of {visible}, as Wan SP Settings asks."
    fact = f"Only one GPU ({_name_of(device)}) is visible" if visible else "No GPU is visible"
    if (installed := _installed_gpus()) > max(visible, 1):
        return (
            f"{fact}, but this machine has {installed}. Start ComfyUI with --cuda-device all (before "
            "ComfyUI 0.33: without --cuda-device), and with CUDA_VISIBLE_DEVICES unset."
        )
    return f"{fact}, so one device does all the work."


def _installed_gpus() -> int:
    """Count the machine's NVIDIA GPUs, those that are hidden from this process too."""
    if (program := shutil.which("nvidia-smi")) is None:
        return 0
    listing = subprocess.run([program, "-L"], capture_output=True, check=False).stdout
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())
