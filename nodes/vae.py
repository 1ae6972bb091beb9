"""The VAE: ComfyUI's own object, with its cropping and tiling, around layers that run in the workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from wan_sp.models.source import Source
from wan_sp.models.vae.codec import Codec
from wan_sp.models.vae.parallelize import codec_of
from wan_sp.models.vae.schedule import SplitOptions
from wan_sp.nodes import comfy_compat
from wan_sp.nodes.patcher import ModuleStub, Patcher, refuse
from wan_sp.nodes.pooled_model import PooledModel
from wan_sp.nodes.settings import Settings, home_device
from wan_sp.remote.vae import VAEProxy
from wan_sp.sp_backend.errors import InputError


def load_vae(path: Path, split: str, halo_latents: int | None, settings: Settings) -> Any:
    """Build the VAE from the file's header. The workers start, and load it, at the first clip."""
    options = SplitOptions(split, halo_latents)
    devices = settings.pool_devices(comfy_compat.vae_device())
    source = Source(AutoencoderKLWan, path)
    checkpoint = source.read()
    vae = comfy_compat.empty_vae(checkpoint.stored.tensors)
    if vae is None or vae.latent_channels != checkpoint.config["z_dim"]:
        raise InputError(
            f"ComfyUI does not know {path.name!r} as a Wan VAE; "
            "use wan_2.1_vae.safetensors or wan2.2_vae.safetensors."
        )
    checkpoint.warn_of_unused()
    model = Autoencoder(PooledModel(VAEProxy, source, devices, settings.speeds), options)
    comfy_compat.fill_vae(vae, model, Patcher.around(model, home_device(devices, comfy_compat.vae_device())))
    return vae


class Autoencoder(ModuleStub):
    """Replaces ComfyUI's WanVAE. A batch is run one clip at a time, to bound the workers' memory."""

    def __init__(self, pooled_model: PooledModel[VAEProxy], options: SplitOptions) -> None:
        super().__init__(pooled_model, frozenset({"encoder", "decoder", "conv1", "conv2"}))
        self._options = options

    def encode(self, x: Tensor) -> Tensor:
        """Return the latent mean, unnormalized: ComfyUI's MODEL normalizes latents."""
        with self._codec(x) as codec:
            return _joined([codec.encode(clip).chunk(2, dim=1)[0] for clip in x.split(1)])

    def decode(self, z: Tensor) -> Tensor:
        with self._codec(z) as codec:
            return _joined([codec.decode(clip, return_dict=False)[0] for clip in z.split(1)])

    def state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("Saving the VAE")

    @contextmanager
    def _codec(self, x: Tensor) -> Iterator[Codec]:
        if torch.is_grad_enabled() and x.requires_grad:
            refuse("Training")
        with self.pooled_model.acquire(x.dtype) as proxy:
            codec = codec_of(proxy)
            codec.options, codec.clamps = self._options, False
            yield codec


def _joined(clips: list[Tensor]) -> Tensor:
    """Concatenate clips, without copying a lone one."""
    return torch.cat(clips) if len(clips) > 1 else clips[0]
