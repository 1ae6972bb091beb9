"""The options of the settings node. Where one is "auto", the workers do as ComfyUI would."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from wan_sp.sp_backend.device_speeds import read_speeds
from wan_sp.sp_backend.devices import check_halves, resolve_devices
from wan_sp.sp_backend.errors import UnsupportedError

ATTENTION_BACKENDS = ("auto", "native", "sage", "flash", "_flash_3", "xformers")
COMPUTE_DTYPES = {"auto": None, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
WEIGHT_PLACEMENTS = ("auto", "replicate", "shard", "offload")
FP8_MATMUL = {"auto": None, "on": True, "off": False}
CFG_PARALLEL: dict[str, bool | str] = {"auto": "auto", "on": True, "off": False}


@dataclass(frozen=True)
class Settings:
    sp_degree: int = 0
    devices: str = ""
    attention_backend: str = "auto"
    compute_dtype: str = "auto"
    weight_placement: str = "auto"
    fp8_matmul: str = "auto"
    cfg_parallel: str = "auto"
    device_speeds: str = "auto"
    fp8_exchange: bool = False

    @property
    def speeds(self) -> str:
        return self.device_speeds.strip() or "auto"

    def pool_devices(self, comfyuis: torch.device) -> tuple[torch.device, ...]:
        """With none named, they are of the kind that ComfyUI uses."""
        if not self.devices.strip() and comfyuis.type not in ("cuda", "cpu"):
            raise UnsupportedError(
                f"ComfyUI runs on {comfyuis.type!r}, and wan-sp only on CUDA GPUs and CPUs; "
                "use the stock loader."
            )
        devices = resolve_devices(self.sp_degree or None, self.devices.strip() or comfyuis.type)
        read_speeds(self.speeds, len(devices))
        check_halves(CFG_PARALLEL[self.cfg_parallel], len(devices))
        return devices


def home_device(pool: Sequence[torch.device], comfyuis: torch.device) -> torch.device:
    """Where ComfyUI is told that a model is. It unloads the model when that device runs short."""
    return pool[0] if comfyuis not in pool and pool[0].type == comfyuis.type else comfyuis
