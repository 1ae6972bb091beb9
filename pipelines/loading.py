"""Have workers load a pipeline's large models, as stock `from_pretrained` would have."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from wan_sp.pipelines.drivers import STAND_INS
from wan_sp.pipelines.folders import HUB_OPTIONS
from wan_sp.pipelines.remote.stand_in import StandIn
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.pool.pool import Pool

_PASSED_ON = ("use_safetensors", "low_cpu_mem_usage", "disable_mmap")

LOADING_OPTIONS = (
    *HUB_OPTIONS,
    *_PASSED_ON,
    *("torch_dtype", "dtype", "variant", "device_map", "quantization_config", "trust_remote_code"),
)
"""The keywords of stock `from_pretrained` that we honour, or refuse with a reason."""


def start_loading(
    name: str, folder: Path, devices: Sequence[torch.device], given: Mapping[str, Any]
) -> StandIn:
    """A stand-in for the component `name`, which loads while the caller loads the text encoder."""
    if given.get("quantization_config") is not None:
        raise UnsupportedError(
            "quantization_config does not reach worker processes; start the script with `wan-sp run`."
        )
    dtype = given.get("dtype") or given.get("torch_dtype")
    if isinstance(dtype, dict):
        dtype = dtype.get(name, dtype.get("default", torch.float32))
    if not isinstance(dtype, torch.dtype | None):
        raise InputError(f"{dtype!r} is not a torch dtype; give one such as torch.bfloat16.")
    options = {"torch_dtype": dtype} | {key: given[key] for key in _PASSED_ON if key in given}
    variant = given.get("variant")
    if variant and any(f".{variant}" in file.name for file in (folder / name).iterdir()):
        options["variant"] = variant
    return STAND_INS[name].load(Pool.shared(devices), folder / name, options)
