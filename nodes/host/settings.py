"""The options of the settings node. Where one is "auto", the workers do as ComfyUI would."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from wan_sp.models import options
from wan_sp.nodes.host import gpus
from wan_sp.sp_backend.device_speeds import read_speeds
from wan_sp.sp_backend.devices import check_cfg_parallel, resolve_devices
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.hidden_gpus import is_hidden

COMPUTE_DTYPES: dict[str, torch.dtype | None] = {
    "auto": None,
    **{choice: getattr(torch, name) for choice, name in options.DTYPE_NAMES.items()},
}
FP8_MATMUL = {choice: x if isinstance(x, bool) else None for choice, x in options.AUTO_ON_OFF.items()}
CFG_PARALLEL = options.AUTO_ON_OFF


@dataclass(frozen=True)
class Settings:
    """The settings node's inputs. Saved workflows store them by position, so add new ones at the end."""

    sp_degree: int = options.SP_DEGREE.node_default
    devices: str = options.DEVICES.node_default
    attention_backend: str = options.ATTENTION_BACKEND.node_default
    compute_dtype: str = options.COMPUTE_DTYPE.node_default
    weight_placement: str = options.WEIGHT_PLACEMENT.node_default
    fp8_matmul: str = options.FP8_MATMUL.node_default
    cfg_parallel: str = options.CFG_PARALLEL.node_default
    device_speeds: str = options.DEVICE_SPEEDS.node_default
    fp8_exchange: bool = options.FP8_EXCHANGE.node_default

    @property
    def speeds(self) -> str:
        return self.device_speeds.strip() or "auto"

    def pool_devices(self, comfyuis: torch.device) -> tuple[torch.device, ...]:
        """Return the checked devices. With none named, they are of the kind that ComfyUI uses.

        Some may be hidden from ComfyUI's process, so give torch and ComfyUI only their `home_device`.
        """
        if not self.devices.strip() and comfyuis.type not in ("cuda", "cpu"):
            raise UnsupportedError(
                f"ComfyUI runs on {comfyuis.type!r}, and wan-sp only on CUDA GPUs and CPUs; "
                "use the stock loader."
            )
        named = self.devices.strip() or comfyuis.type
        devices = resolve_devices(self.sp_degree or None, named, 0 if named == "cpu" else gpus.usable_count())
        read_speeds(self.speeds, len(devices))
        check_cfg_parallel(CFG_PARALLEL[self.cfg_parallel], len(devices))
        return devices


def home_device(pool: Sequence[torch.device], comfyuis: torch.device) -> torch.device:
    """Return the device that ComfyUI is told the model is on. It unloads the model when that runs short.

    ComfyUI puts the model's inputs there, so it is never a GPU that is hidden from ComfyUI's process.
    """
    usable = [device for device in pool if device.type == comfyuis.type and not is_hidden(device)]
    return usable[0] if usable and comfyuis not in pool else comfyuis
