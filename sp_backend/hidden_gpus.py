"""Find the GPUs that `CUDA_VISIBLE_DEVICES` hides from this process, without initializing them in it.

They are numbered after the visible ones: a process that sees one GPU calls the first hidden one cuda:1.
Such a device is only a name, for a pool to start a worker on. Never pass it to torch.
"""

import functools
import json
import logging
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from wan_sp.sp_backend.interpreter import python_command, safe_python_path

logger = logging.getLogger(__name__)

VISIBILITY_VARIABLE = "CUDA_VISIBLE_DEVICES"
LISTING_SECONDS = 20.0


class Gpu(NamedTuple):
    uuid: str
    name: str


class Search(NamedTuple):
    """The result of looking for hidden GPUs."""

    gpus: tuple[Gpu, ...] = ()
    """In CUDA's order, which is fastest first unless `CUDA_DEVICE_ORDER` says otherwise."""
    failure: str | None = None
    """Why the machine's GPUs could not be listed."""


class _ListingError(Exception):
    pass


def is_hidden(device: torch.device) -> bool:
    return device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()


def gpu_of(device: torch.device) -> Gpu:
    """Return the UUID and the name of a visible or a hidden GPU."""
    if is_hidden(device):
        return find_hidden_gpus().gpus[device.index - torch.cuda.device_count()]
    properties = torch.cuda.get_device_properties(device)
    return Gpu(str(properties.uuid), properties.name)


@functools.cache
def find_hidden_gpus() -> Search:
    """Look for hidden NVIDIA GPUs. It is done once, so their numbers stay and a failure costs one wait."""
    if VISIBILITY_VARIABLE not in os.environ or torch.version.hip or not torch.cuda.is_available():
        return Search()
    visible = {gpu_of(torch.device("cuda", index)).uuid for index in range(torch.cuda.device_count())}
    try:
        listed = _list_all_gpus()
    except _ListingError as error:
        logger.warning("wan-sp could not list this machine's GPUs: %s.", error)
        return Search(failure=str(error))
    if not visible <= {gpu.uuid for gpu in listed}:  # A visible one could then pass for a hidden one.
        return Search(failure="the driver's list lacks the GPU in use")
    return Search(tuple(gpu for gpu in listed if gpu.uuid not in visible))


def _list_all_gpus() -> list[Gpu]:
    """Run `list_gpus.py` with no GPU hidden."""
    python, variables = python_command()
    environment = {name: value for name, value in os.environ.items() if name != VISIBILITY_VARIABLE}
    environment |= variables | {"PYTHONPATH": safe_python_path(os.environ.get("PYTHONPATH", ""))}
    try:
        # Not `subprocess.run`: after a timeout it waits for the child, which may be stuck in the driver.
        child = subprocess.Popen(
            [python, str(Path(__file__).with_name("list_gpus.py"))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            errors="replace",
        )
    except OSError as error:
        raise _ListingError(error) from error
    try:
        output, errors = child.communicate(timeout=LISTING_SECONDS)
    except subprocess.TimeoutExpired as error:
        child.kill()
        raise _ListingError(f"the driver did not answer in {LISTING_SECONDS:g} s") from error
    if child.returncode:
        raise _ListingError(_last_line(errors) or f"the listing ended with status {child.returncode}")
    try:
        return [Gpu(*each) for each in json.loads(_last_line(output))]  # A `.pth` file may print before it.
    except json.JSONDecodeError as error:
        raise _ListingError(f"the listing printed {_last_line(output)!r}") from error


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
