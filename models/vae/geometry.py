"""The frame rates, sizes and receptive field of the VAE's encoder or decoder, read from its layers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, WanResidualBlock
from torch import Tensor, nn

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.memory import HEADROOM_BYTES


def frames_of(latents: range, rate: int) -> range:
    """Return the frames that `latents` cover at `rate` frames each. The first latent covers only one."""
    start, stop = (max(0, (latent - 1) * rate + 1) for latent in (latents.start, latents.stop))
    return range(start, stop)


class TemporalStage(NamedTuple):
    """A block of the network that looks back in time."""

    module: Any
    convs: tuple[nn.Conv3d, ...]
    """Its convolutions along time."""
    rate: int
    """Frames for each latent frame, where it begins."""
    mode: str | None
    """Its kind of resampling, if it has one."""

    @property
    def context(self) -> int:
        return sum(conv.kernel_size[0] - 1 for conv in self.convs)


def stages(network: nn.Module, rate: int) -> Iterator[TemporalStage]:
    """The stages of an encoder or decoder in the order in which they run, given its input's rate."""
    for module in _blocks(network):
        convs = tuple(m for m in module.modules() if isinstance(m, nn.Conv3d) and m.kernel_size[0] > 1)
        mode = module.mode if isinstance(module, WanResample) else None
        yield TemporalStage(module, convs, rate, mode)
        rate = rate * 2 if mode == "upsample3d" else rate // 2 if mode == "downsample3d" else rate


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, (WanResidualBlock, WanResample, nn.Conv3d)):
            yield child
        else:
            yield from _blocks(child)


class Side(NamedTuple):
    """The shape of a network's input or output, relative to the latents."""

    channels: int
    rate: int
    """Frames for each latent frame."""
    scale: int
    """Rows for each latent row, and columns likewise."""


@dataclass(frozen=True)
class Geometry:
    """The shapes of one direction of a VAE: encoding or decoding."""

    encodes: bool
    source: Side
    target: Side
    """As the network gives it: the 2.2 decoder's pixels are still folded into patches."""
    patch: int
    """The side of the patches into which the input is yet to be folded, or the output unfolded."""
    receptive_field: int
    """How many earlier latent frames can change one."""
    needs_whole_strides: bool
    """Whether pixels must fill whole latent cells. The 2.1 VAE drops what is left over."""
    values_per_latent: int
    """About how many activations are alive at the peak, for each latent row and column."""

    @classmethod
    def of(cls, vae: AutoencoderKLWan, encodes: bool) -> "Geometry":
        config = vae.config
        levels, patch = len(config.dim_mult) - 1, config.patch_size or 1
        rate, scale = 2 ** sum(config.temperal_downsample[:levels]), 2**levels
        if encodes:
            source = Side(config.in_channels // patch**2, rate, scale * patch)
            target = Side(2 * config.z_dim, 1, 1)
        else:
            source, target = Side(config.z_dim, 1, 1), Side(config.out_channels, rate, scale)
        field = _receptive_field(vae.encoder if encodes else vae.decoder, source.rate, target.rate)
        width = config.base_dim if encodes else config.decoder_base_dim or config.base_dim
        frames_alive = 90 if config.is_residual else 60  # At full size; see `benchmarks/memory.py vae`.
        return cls(encodes, source, target, patch, field, config.is_residual, frames_alive * width * scale**2)

    @property
    def name(self) -> str:
        return "encode" if self.encodes else "decode"

    def prefolded(self) -> "Geometry":
        """Return the geometry of an encoder whose input is already patchified, as stock tiling gives it."""
        channels, rate, scale = self.source
        return replace(self, source=Side(channels * self.patch**2, rate, scale // self.patch), patch=1)

    def latents_in(self, frames: int) -> int:
        """How many latent frames this many input frames complete."""
        return (frames - 1) // self.source.rate + 1

    def activation_bytes(self, shard: Tensor) -> int:
        latents = len(shard) * shard.shape[3:].numel() // self.source.scale**2
        return latents * self.values_per_latent * shard.itemsize + HEADROOM_BYTES

    def check(self, x: Tensor) -> None:
        channels, _, spatial_stride = self.source
        if x.ndim != 5 or x.shape[1] != channels or not x.shape[0]:
            raise InputError(
                f"This VAE {self.name}s tensors of shape (batch, {channels}, frames, height, width), "
                f"not {tuple(x.shape)}; check the order of the axes, and that the VAE suits the model."
            )
        if any(
            size < spatial_stride or (self.needs_whole_strides and size % spatial_stride)
            for size in x.shape[3:]
        ):
            raise InputError(
                f"This VAE cannot {self.name} a height and width of {x.shape[3]} and {x.shape[4]}; "
                f"use multiples of {spatial_stride}."
            )


def _receptive_field(network: nn.Module, rate_in: int, rate_out: int) -> int:
    """Count the earlier latent frames that one depends on, by following a frame back through the stages."""
    late = 10_000
    frame = frames_of(range(late, late + 1), rate_out).start
    for stage in reversed(list(stages(network, rate_in))):
        if stage.mode == "upsample3d":
            frame = (frame + 1) // 2
        elif stage.mode == "downsample3d":
            frame *= 2
        frame -= stage.context
    return late - frame // rate_in
