"""Tiny Wan models of every kind, from the real classes. A seed gives the same weights in any process."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline
from packaging.version import Version
from PIL import Image

from wan_sp.pipelines import miniature

needs_group_offload = pytest.mark.skipif(
    Version(diffusers.__version__) < Version("0.37") and not torch.cuda.is_available(),
    reason="this diffusers cannot offload in groups without an accelerator",
)

TOLERANCE = 1e-4
IMAGE_WIDTH = 16
IMAGE_TOKENS = 5

_SEES_IMAGES = {"in_channels": 36, "image_dim": IMAGE_WIDTH, "added_kv_proj_dim": 48}
TRANSFORMERS = {
    "t2v": {},
    "i2v": _SEES_IMAGES,
    "flf2v": {**_SEES_IMAGES, "pos_embed_seq_len": 2 * IMAGE_TOKENS},
    "a14b": {},
    "a14b-i2v": {"in_channels": 36},
    "5b": {"in_channels": 48, "out_channels": 48},
    "5b-i2v": {"in_channels": 48, "out_channels": 48},
}
VAES = {
    "2.1": {},
    "2.2": {
        "decoder_base_dim": 6,
        "z_dim": 48,
        "is_residual": True,
        "in_channels": 12,
        "out_channels": 12,
        "patch_size": 2,
        "scale_factor_spatial": 16,
        "latents_mean": [0.1] * 48,
        "latents_std": [1.5] * 48,
    },
}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same(ours, stock, tolerance=TOLERANCE):
    torch.testing.assert_close(torch.as_tensor(ours), torch.as_tensor(stock), rtol=0, atol=tolerance)


def distance(a, b):
    return (torch.as_tensor(a).float() - torch.as_tensor(b).float()).abs().max().item()


def transformer(kind="t2v", seed=0, **config):
    torch.manual_seed(seed)
    return miniature.transformer(**{**TRANSFORMERS[kind], **config})


def transformer_inputs(kind, batch, frames, height, width):
    config = TRANSFORMERS[kind]
    inputs = {
        "hidden_states": randn(batch, config.get("in_channels", 16), frames, height, width),
        "timestep": torch.tensor([900.0, 300.0])[:batch],
        "encoder_hidden_states": randn(
            batch, 512 if "image_dim" in config else 7, miniature.TEXT_WIDTH, seed=1
        ),
    }
    if "image_dim" in config:
        pictures = batch * (2 if kind == "flf2v" else 1)
        inputs["encoder_hidden_states_image"] = randn(pictures, IMAGE_TOKENS, IMAGE_WIDTH, seed=2)
    if kind.startswith("5b"):  # A clean first frame, and a different timestep for every other token.
        timestep = 500 + 100 * randn(batch, frames, (height // 2) * (width // 2), seed=3)
        timestep[:, 0] = 0
        inputs["timestep"] = timestep.flatten(1)
    return inputs


def vae(version="2.1", **config):
    torch.manual_seed(0)
    return miniature.vae(**{**VAES[version], **config})


def takes_image(kind):
    return kind.endswith(("i2v", "flf2v"))


def stock_class(kind):
    return WanImageToVideoPipeline if takes_image(kind) else WanPipeline


def build_pipeline(kind):
    parts = {"transformer": transformer(kind), "vae": vae("2.2" if kind.startswith("5b") else "2.1")}
    parts |= miniature.text_components()
    if kind.startswith("a14b"):
        parts |= {"transformer_2": transformer(kind, seed=1), "boundary_ratio": 0.875}
    if "image_dim" in TRANSFORMERS[kind]:
        from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel

        sizes = {"hidden_size": IMAGE_WIDTH, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
        config = CLIPVisionConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        parts["image_encoder"] = CLIPVisionModel(config).eval()
        parts["image_processor"] = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    return stock_class(kind)(**parts, expand_timesteps=kind.startswith("5b"))


def picture(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 60, 3), dtype=np.uint8))


def request(kind="t2v", **changes):
    """A call for 3 x 3 x 5 = 45 tokens. With two steps, both experts of A14B take a turn."""
    cell = 32 if kind.startswith("5b") else 16
    arguments = {"prompt": "a heron takes off", "height": 3 * cell, "width": 5 * cell, "num_frames": 9}
    arguments |= {
        "num_inference_steps": 2,
        "generator": torch.Generator().manual_seed(7),
        "output_type": "pt",
    }
    if takes_image(kind):
        arguments["image"] = picture()
    if kind == "flf2v":
        arguments["last_image"] = picture(1)
    return arguments | changes
