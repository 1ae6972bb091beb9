"""Tiny Wan models of every kind, from the real classes. A seed gives the same weights in any process."""

import diffusers
import numpy as np
import pytest
import torch
from packaging.version import Version
from PIL import Image

import wan_sp
from wan_sp.tools import tiny_models
from wan_sp.tools.tiny_models import randn

needs_group_offload = pytest.mark.skipif(
    Version(diffusers.__version__) < Version("0.37") and not torch.cuda.is_available(),
    reason="this diffusers cannot offload in groups without an accelerator",
)

TOLERANCE = 1e-4
IMAGE_WIDTH = 16
IMAGE_TOKENS = 5
FACE_SIZE = 16

_SEES_IMAGES = {"in_channels": 36, "image_dim": IMAGE_WIDTH, "added_kv_proj_dim": 48}
TRANSFORMERS = {
    "t2v": {},
    "i2v": _SEES_IMAGES,
    "flf2v": {**_SEES_IMAGES, "pos_embed_seq_len": 2 * IMAGE_TOKENS},
    "a14b": {},
    "a14b-i2v": {"in_channels": 36},
    "5b": {"in_channels": 48, "out_channels": 48},
    "5b-i2v": {"in_channels": 48, "out_channels": 48},
    "v2v": {},
    "vace": {"model_cls": diffusers.WanVACETransformer3DModel, "num_layers": 3, "vace_layers": [0, 2]},
    "animate": {
        "model_cls": diffusers.WanAnimateTransformer3DModel,
        **_SEES_IMAGES,
        "motion_encoder_channel_sizes": {"4": 8, "8": 8, "16": 8},
        "motion_encoder_size": FACE_SIZE,
        "motion_style_dim": 8,
        "motion_dim": 4,
        "motion_encoder_dim": 16,
        "face_encoder_hidden_dim": 16,
        "face_encoder_num_heads": 2,
        "inject_face_latents_blocks": 1,
    },
}
_PIPELINES = {"i2v": "ImageToVideo", "v2v": "VideoToVideo", "vace": "VACE", "animate": "Animate", "t2v": ""}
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


def assert_same(ours, stock, tolerance=TOLERANCE):
    torch.testing.assert_close(torch.as_tensor(ours), torch.as_tensor(stock), rtol=0, atol=tolerance)


def distance(a, b):
    return (torch.as_tensor(a).float() - torch.as_tensor(b).float()).abs().max().item()


def weights_in(model):
    """Count those that this process holds, without the walks that a proxy refuses."""
    own = sum(x.numel() for x in model._parameters.values() if x is not None)
    return own + sum(weights_in(child) for child in model._modules.values())


def transformer(kind="t2v", seed=0, **config):
    torch.manual_seed(seed)
    return tiny_models.transformer(**{**TRANSFORMERS[kind], **config})


def transformer_inputs(kind, batch, frames, height, width):
    config = TRANSFORMERS[kind]
    inputs = {
        "hidden_states": randn(batch, config.get("in_channels", 16), frames, height, width),
        "timestep": torch.tensor([900.0, 300.0])[:batch],
        "encoder_hidden_states": randn(
            batch, 512 if "image_dim" in config else 7, tiny_models.TEXT_WIDTH, seed=1
        ),
    }
    if "image_dim" in config:
        pictures = batch * (2 if kind == "flf2v" else 1)
        inputs["encoder_hidden_states_image"] = randn(pictures, IMAGE_TOKENS, IMAGE_WIDTH, seed=2)
    if kind == "vace":
        inputs["control_hidden_states"] = randn(batch, 96, frames, height, width, seed=4)
        inputs["control_hidden_states_scale"] = torch.tensor([0.7, 1.3])
    if kind == "animate":
        inputs["pose_hidden_states"] = randn(batch, 16, frames - 1, height, width, seed=4)
        inputs["face_pixel_values"] = randn(batch, 3, 4 * frames - 7, FACE_SIZE, FACE_SIZE, seed=5)
    if kind.startswith("5b"):  # A clean first frame, and a different timestep for every other token.
        timestep = 500 + 100 * randn(batch, frames, (height // 2) * (width // 2), seed=3)
        timestep[:, 0] = 0
        inputs["timestep"] = timestep.flatten(1)
    return inputs


def vae(version="2.1", **config):
    torch.manual_seed(0)
    return tiny_models.vae(**{**VAES[version], **config})


def takes_image(kind):
    return kind.endswith(("i2v", "flf2v"))


def task(kind):
    """As `custom_pipeline` names it."""
    return "i2v" if takes_image(kind) else kind if kind in _PIPELINES else "t2v"


def stock_class(kind):
    return getattr(diffusers, f"Wan{_PIPELINES[task(kind)]}Pipeline")


def our_class(kind):
    return getattr(wan_sp, f"WanSP{_PIPELINES[task(kind)]}Pipeline")


def build_pipeline(kind):
    parts = {"transformer": transformer(kind), "vae": vae("2.2" if kind.startswith("5b") else "2.1")}
    parts |= tiny_models.text_components()
    if kind.startswith("a14b"):
        parts |= {"transformer_2": transformer(kind, seed=1), "boundary_ratio": 0.875}
    if "image_dim" in TRANSFORMERS[kind]:
        from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel

        sizes = {"hidden_size": IMAGE_WIDTH, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
        config = CLIPVisionConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        parts["image_encoder"] = CLIPVisionModel(config).eval()
        parts["image_processor"] = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    if kind.startswith("5b"):
        parts["expand_timesteps"] = True
    return stock_class(kind)(**parts)


def picture(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 60, 3), dtype=np.uint8))


def clip(frames, seed=0, size=(80, 48)):
    return [picture(100 * seed + frame).resize(size) for frame in range(frames)]


def masks(frames):
    """The first frame and a corner of the others are kept."""
    kept = np.full((frames, 48, 80), 255, np.uint8)
    kept[0], kept[:, :17, :23] = 0, 0
    return [Image.fromarray(frame) for frame in kept]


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
    if kind == "v2v":
        arguments |= {"video": clip(arguments.pop("num_frames")), "num_inference_steps": 3, "strength": 0.7}
    if kind == "vace":
        arguments |= {"video": clip(9), "mask": masks(9), "reference_images": [picture(1)]}
    if kind == "animate":  # In two segments.
        frames = arguments.pop("num_frames")
        arguments |= {"image": picture(), "pose_video": clip(frames, 1), "face_video": clip(frames, 2)}
        arguments |= {"segment_frame_length": 5, "guidance_scale": 2.0}
    return arguments | changes
