"""The toy's VAE: Wan 2.2's kind, with 8 channels and 8 pixels to a latent's side."""

import numpy as np
import shapes
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.optimization import get_cosine_schedule_with_warmup
from tqdm import trange

CHANNELS = 8
CONFIG = {
    "base_dim": 12,
    "decoder_base_dim": 12,
    "z_dim": CHANNELS,
    "dim_mult": [1, 2, 2],
    "temperal_downsample": [True, True],
    "num_res_blocks": 1,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 8,
}
STEPS = 1500


def clips(count: int, frames: int, side: int, rng: np.random.Generator) -> torch.Tensor:
    """Square cuts of clips in which the scene may change."""
    videos = []
    for _ in range(count):
        first, second = (shapes.TRAINED[index] for index in rng.integers(len(shapes.TRAINED), size=2))
        video = shapes.film({0: first, 1 + 4 * int(rng.integers(1, 8)): second}, frames + 8, rng)
        start, (top, left) = 4 * rng.integers(3), rng.integers(shapes.SIDE - side + 1, size=2)
        videos.append(video[start : start + frames, top : top + side, left : left + side])
    return torch.from_numpy(np.stack(videos)).movedim(-1, 1) / 127.5 - 1


def train(steps: int = STEPS) -> AutoencoderKLWan:
    torch.manual_seed(0)
    rng, vae = np.random.default_rng(0), AutoencoderKLWan(**CONFIG)
    optimizer = torch.optim.AdamW(vae.parameters(), 3e-3, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, 50, steps)
    for step in (bar := trange(steps, desc="VAE", mininterval=10)):
        video = clips(4, 9, 32, rng) if step < 0.9 * steps else clips(2, 17, shapes.SIDE, rng)
        latents = vae.encode(video).latent_dist.mode()
        # Noise makes the decoder forgive the transformer's errors, and the penalty keeps the noise felt.
        decoded = vae.decode(latents + 0.15 * torch.randn_like(latents)).sample
        loss = F.smooth_l1_loss(decoded, video, beta=0.2) + 2e-3 * latents.square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)
    with torch.no_grad():
        latents = vae.encode(clips(32, 17, shapes.SIDE, rng)).latent_dist.mode().transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=latents.mean(1).tolist(), latents_std=latents.std(1).tolist())
    return vae.eval()
