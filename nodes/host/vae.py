"""The VAE: ComfyUI's own object, with its cropping and tiling, around layers that run in the workers."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from wan_sp.models.source import Source
from wan_sp.models.vae.codec import Codec
from wan_sp.models.vae.parallelize import codec_of
from wan_sp.models.vae.schedule import SplitOptions
from wan_sp.nodes.comfy import flags as comfy_flags
from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.comfy import vae as comfy_vae
from wan_sp.nodes.comfy.attributes import DEEP_CLONE
from wan_sp.nodes.comfy.objects import VAE
from wan_sp.nodes.comfy.used_names import used_by
from wan_sp.nodes.host import workers
from wan_sp.nodes.host.settings import Settings, home_device
from wan_sp.nodes.host.status import Status
from wan_sp.remote import model_runner
from wan_sp.remote.vae import VAEProxy
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError
from wan_sp.sp_backend.pool.pool import Pool


def load_vae(path: Path, split: str, halo_latents: int | None, settings: Settings) -> VAE:
    """Build the VAE from the file's header. The workers start, and load it, at the first clip."""
    _check_names()
    options = SplitOptions(split, halo_latents)
    devices = settings.pool_devices(comfy_memory.vae_device())
    source = Source(AutoencoderKLWan, path)
    checkpoint = source.read()
    vae = comfy_vae.empty_vae(checkpoint.stored)
    _check_names(vae=vae)
    if vae is None or vae.latent_channels != checkpoint.config["z_dim"]:
        raise InputError(
            f"ComfyUI does not know {path.name!r} as a Wan VAE; "
            "use wan_2.1_vae.safetensors or wan2.2_vae.safetensors."
        )
    checkpoint.warn_of_unused()
    model = Autoencoder(source, options, devices, settings.speeds)
    patcher = _Patcher(model, home_device(devices, comfy_memory.vae_device()), CPU, size=1)
    comfy_vae.fill_vae(vae, model, patcher)
    return vae


def _check_names(**objects: Any) -> None:
    """Raise if ComfyUI, or its VAE object, lacks a private name that this module needs."""
    names = used_by("host.vae.load_vae") - {DEEP_CLONE}  # We refuse that.
    comfy_names.require(comfy_names.missing(names, **objects), "its VAE", "use the stock VAE loader")


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} does not work with wan-sp's VAE, whose layers are in other processes; "
        "bypass the node that asks for it, or use the stock VAE loader."
    )


class Autoencoder(nn.Module):
    """Replaces ComfyUI's WanVAE. A batch is run one clip at a time, to bound the workers' memory.

    ComfyUI may keep it for long, even after the settings have changed. So it is loaded when it is used.
    """

    def __init__(
        self, source: Source, options: SplitOptions, devices: Sequence[torch.device], speeds: str
    ) -> None:
        super().__init__()
        self.pool = workers.pool_on(devices)
        self._status = Status(devices)
        self._source, self._options, self._speeds = source, options, speeds
        self._proxies: dict[torch.dtype, VAEProxy] = {}  # At most one. As an attribute it would be a layer.

    def __getattr__(self, name: str) -> Any:
        if name in comfy_vae.WAN_LAYERS:
            _refuse(f"Reaching into {name!r}")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if callable(value):
            _refuse(f"Replacing {name!r}")
        super().__setattr__(name, value)

    def unload(self) -> None:
        for proxy in self._proxies.values():
            workers.free(proxy.handle, model_runner.offload_to_cpu)

    def encode(self, x: Tensor) -> Tensor:
        """Return the latent mean, unnormalized: ComfyUI's MODEL normalizes latents."""
        with self._codec(x) as codec:
            return _joined([codec.encode(clip).chunk(2, dim=1)[0] for clip in x.split(1)])

    def decode(self, z: Tensor) -> Tensor:
        with self._codec(z) as codec:
            return _joined([codec.decode(clip, return_dict=False)[0] for clip in z.split(1)])

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("Saving")

    @contextlib.contextmanager
    def _codec(self, x: Tensor) -> Iterator[Codec]:
        if torch.is_grad_enabled() and x.requires_grad:
            _refuse("Training")
        with workers.serving(self.pool):
            codec = codec_of(self._proxy(x.dtype))
            codec.options, codec.clamps = self._options, False
            yield codec

    def _proxy(self, dtype: torch.dtype) -> VAEProxy:
        proxy = self._proxies.get(dtype)
        if proxy is None or not proxy.handle.is_open:
            with workers.starting(self.pool, self._status):
                self._status.show("Loading the VAE...")
                proxy = VAEProxy.load(self.pool, self._source._replace(dtype=dtype))
            proxy.device_speeds, proxy.local_models = self._speeds, workers.comfyuis_models(self.pool)
            self._proxies = {dtype: proxy}
        try:
            if proxy.info is None:
                proxy.wait_until_loaded()
                proxy.handle.change(model_runner.reserve, comfy_flags.reserved_bytes())
            proxy.handle.restore()
        except WanSPError:
            proxy.handle.close()  # So that the next prompt tries again.
            raise
        self._status.show_in_use()
        return proxy


class _Patcher(comfy_vae.ModelPatcher):
    """It reports a size of one byte, so ComfyUI evicts nothing for it, and unloads it first and whole."""

    model: Autoencoder  # type: ignore[assignment]

    @property
    def pool(self) -> Pool:
        return self.model.pool

    def load(self, *args: Any, **kwargs: Any) -> None:
        """Load nothing: the workers load the layers at the first clip."""

    def detach(self, unpatch_all: bool = True) -> Any:
        """Unload the VAE, unless `unpatch_all` is False, which means that a clone is taking its place."""
        if unpatch_all:
            self.model.unload()
        return super().detach(unpatch_all)

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("Copying it to another device")


def _joined(clips: list[Tensor]) -> Tensor:
    """Concatenate clips, without copying a lone one."""
    return torch.cat(clips) if len(clips) > 1 else clips[0]
