"""The options that our pipelines add to the stock ones."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch

from wan_sp.models.transformer.weight_placement import PLACEMENTS
from wan_sp.models.transformer.weights import WeightOptions
from wan_sp.models.vae.schedule import SplitOptions
from wan_sp.sp_backend.device_speeds import Wanted, read_speeds
from wan_sp.sp_backend.devices import Devices, check_halves, resolve_devices
from wan_sp.sp_backend.errors import InputError, check_choice, check_count, suggest
from wan_sp.sp_backend.mesh import launched_world_size


@dataclass(frozen=True)
class Options:
    sp_degree: int | None = None
    devices: Devices | None = None
    cfg_parallel: bool | str = "auto"
    vae_split: str = "auto"
    vae_halo_latents: int | None = None
    weight_placement: str = "auto"
    fp8_matmul: bool = False
    device_speeds: Wanted = "auto"
    fp8_exchange: bool = False
    low_bit_matmul: bool = False

    def __post_init__(self) -> None:
        if self.sp_degree is not None:
            check_count("sp_degree", self.sp_degree, 1)
        check_choice("cfg_parallel", self.cfg_parallel, ("auto", True, False))
        check_choice("weight_placement", self.weight_placement, ("auto", *PLACEMENTS))
        check_choice("fp8_matmul", self.fp8_matmul, (True, False))
        check_choice("fp8_exchange", self.fp8_exchange, (True, False))
        check_choice("low_bit_matmul", self.low_bit_matmul, (True, False))
        read_speeds(self.device_speeds)
        _ = self.vae  # It checks itself.

    def check_ranks(self, ranks: int) -> None:
        read_speeds(self.device_speeds, ranks)
        check_halves(self.cfg_parallel, ranks)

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
        """In a form that JSON can hold, as a pipeline's config must be."""
        devices = self.devices
        if devices is not None and not isinstance(devices, str):
            devices = ",".join(map(str, devices)) if isinstance(devices, Iterable) else str(devices)
        speeds = read_speeds(self.device_speeds)
        speeds = speeds if isinstance(speeds, str) else ",".join(map(str, speeds))
        return {**vars(self), "devices": devices, "device_speeds": speeds}


OPTION_NAMES = tuple(field.name for field in fields(Options))


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """diffusers would drop an unknown keyword with a line in the log."""
    for name in given:
        if name not in known:
            remedy = suggest(name, known, f"remove it (ours are {', '.join(OPTION_NAMES)}).")
            raise InputError(f"The option {name!r} is not known; {remedy}")
