"""Between the VAE's latents and the transformer's, which are normalized channel by channel."""

from diffusers import AutoencoderKLWan
from torch import Tensor


def normalize(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """For the transformer, in fp32."""
    mean, deviation = _statistics(vae, latents.float())
    return (latents - mean) / deviation


def denormalize(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """For the decoder."""
    mean, deviation = _statistics(vae, latents)
    return (latents * deviation + mean).to(vae.dtype)


def _statistics(vae: AutoencoderKLWan, like: Tensor) -> list[Tensor]:
    return [like.new_tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std")]
