"""The options that our pipelines add to the stock ones."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import diffusers
import torch
from packaging.version import Version

from wan_sp.models import options
from wan_sp.models.transformer.weights import WeightOptions
from wan_sp.sp_backend.device_speeds import SpeedsOption, read_speeds
from wan_sp.sp_backend.devices import Devices, check_cfg_parallel, resolve_devices
from wan_sp.sp_backend.errors import InputError, suggest
from wan_sp.sp_backend.mesh import launched_world_size
from wan_sp.vae.schedule import SplitOptions


@dataclass(frozen=True)
class Options:
    """The pipelines' keyword options, checked. Defaults and choices are in `models/options.py`."""

    sp_degree: int | None = options.SP_DEGREE.default
    devices: Devices | None = options.DEVICES.default
    cfg_parallel: bool | str = options.CFG_PARALLEL.default
    vae_split: str = options.VAE_SPLIT.default
    vae_halo_latents: int | None = options.VAE_HALO_LATENTS.default
    weight_placement: str = options.WEIGHT_PLACEMENT.default
    fp8_matmul: bool = options.FP8_MATMUL.default
    device_speeds: SpeedsOption = options.DEVICE_SPEEDS.default
    fp8_exchange: bool = options.FP8_EXCHANGE.default
    low_bit_matmul: bool = options.LOW_BIT_MATMUL.default

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            options.OPTIONS[name].check(value)
        read_speeds(self.device_speeds)
        _ = self.vae  # It checks itself.

    def check_ranks(self, ranks: int) -> None:
        read_speeds(self.device_speeds, ranks)
        check_cfg_parallel(self.cfg_parallel, ranks)

    @property
    def vae(self) -> SplitOptions:
        return SplitOptions(self.vae_split, self.vae_halo_latents)

    @property
    def weights(self) -> WeightOptions:
        return WeightOptions(self.weight_placement, self.fp8_matmul, self.low_bit_matmul)

    def pool_devices(self) -> tuple[torch.device, ...] | None:
        """The workers' devices, or None if this process is itself a rank, or the only one."""
        world = launched_world_size()
        if world is not None and (world > 1 or (self.sp_degree is None and self.devices is None)):
            self.check_ranks(self.sp_degree or world)
            return None
        devices = resolve_devices(self.sp_degree, self.devices)
        self.check_ranks(len(devices))
        return devices if len(devices) > 1 else None

    def as_config(self) -> dict[str, Any]:
        """Return the options as JSON values, for the pipeline's config."""
        devices = self.devices
        if devices is not None and not isinstance(devices, str):
            devices = ",".join(map(str, devices)) if isinstance(devices, Iterable) else str(devices)
        speeds = read_speeds(self.device_speeds)
        speeds = speeds if isinstance(speeds, str) else ",".join(map(str, speeds))
        return {**vars(self), "devices": devices, "device_speeds": speeds}


OPTION_NAMES = tuple(field.name for field in fields(Options))


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuse an unknown keyword, which diffusers would drop with a line in the log."""
    for name in given:
        if name not in known:
            remedy = suggest(name, known, f"remove it (ours are {', '.join(OPTION_NAMES)}).")
            raise InputError(f"The option {name!r} is not known; {remedy}")


def with_stock_dtype_name(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `from_pretrained`, with the dtype under the name that this diffusers wants.

    Before 0.40 its pipelines ignore `dtype`, and from then on they warn of `torch_dtype`.
    """
    keywords, is_new = dict(given), Version(diffusers.__version__).release >= (0, 40)
    wanted, other = ("dtype", "torch_dtype") if is_new else ("torch_dtype", "dtype")
    if other in keywords and keywords.get(wanted) is None:
        keywords[wanted] = keywords.pop(other)
    return keywords
