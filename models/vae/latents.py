"""Convert between the VAE's latents and the transformer's, which are normalized per channel."""

from diffusers import AutoencoderKLWan
from torch import Tensor


def normalize(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Convert the VAE's latents to the transformer's, in fp32."""
    mean, deviation = _statistics(vae, latents.float())
    return (latents - mean) / deviation


def denormalize(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Convert the transformer's latents to the VAE's, in its dtype."""
    mean, deviation = _statistics(vae, latents)
    return (latents * deviation + mean).to(vae.dtype)


def _statistics(vae: AutoencoderKLWan, like: Tensor) -> list[Tensor]:
    return [like.new_tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std")]
