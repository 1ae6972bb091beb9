"""The VAE: ComfyUI's own object with its real layers, whose four methods go to the workers where they can."""

from pathlib import Path
from typing import Any

from torch import Tensor

from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.comfy import vae as comfy_vae
from wan_sp.nodes.comfy import wan_vae
from wan_sp.nodes.comfy.objects import VAE
from wan_sp.nodes.comfy.used_names import used_by
from wan_sp.nodes.host import next_vae
from wan_sp.nodes.host.settings import Settings
from wan_sp.nodes.host.status import Status
from wan_sp.nodes.host.vae_engine import VAEEngine
from wan_sp.vae.schedule import SplitOptions


def load_vae(path: Path, split: str, halo_latents: int | None, settings: Settings) -> VAE:
    """Load a VAE as the stock loader does, and parallelize it."""
    _check_names("host.vae.load_vae")
    return parallelize(comfy_vae.load(path), split, halo_latents, settings)


def parallelize(vae: VAE, split: str, halo_latents: int | None, settings: Settings) -> VAE:
    """Return a VAE that runs on all the devices, or `vae` itself if that would gain nothing."""
    options = SplitOptions(split, halo_latents)
    devices = settings.pool_devices(comfy_memory.vae_device())
    status = Status(devices)
    if type(vae) not in (comfy_vae.StockVAE, ParallelVAE):
        status.say(f"On one GPU: a {type(vae).__name__} is not ComfyUI's own kind of VAE.")
        return vae
    _check_names("host.vae.parallelize", "worker.vae.RankVAE", vae=vae)
    vae.throw_exception_if_invalid()
    if devices == (vae.device,) and not wan_vae.is_wan_vae(vae.first_stage_model):  # Wan's has our kernels.
        return vae
    parallel = ParallelVAE.__new__(ParallelVAE)
    parallel.__dict__ = vars(vae)  # The very same, so that a change to either is a change to both.
    parallel.engine = VAEEngine(devices, vae.device, options, settings.speeds, status)
    next_vae.register(parallel)
    return parallel


def _check_names(*definitions: str, **objects: Any) -> None:
    """Raise if ComfyUI, or its VAE object, lacks a private name that these definitions need."""
    gone = comfy_names.missing(used_by(*definitions), **objects)
    comfy_names.require(gone, "its VAE", "use the stock VAE loader")


class ParallelVAE(comfy_vae.StockVAE):
    """Nodes read, copy and patch it as they do any other."""

    __slots__ = ("engine",)
    engine: VAEEngine

    def encode(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.engine.call(self, "encode", args, kwargs)

    def decode(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.engine.call(self, "decode", args, kwargs)

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.engine.call(self, "encode_tiled", args, kwargs)

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.engine.call(self, "decode_tiled", args, kwargs)
