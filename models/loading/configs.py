"""Infer a model's config from the shapes of its tensors, under diffusers' names.

Shapes cannot tell the number of heads, the layers that VACE adds to, or the statistics of the latents.
Those come from the first of the `hints` that fits, or else are those of the real models.
"""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wan_sp.sp_backend.errors import InputError

Shapes = Mapping[str, Sequence[int]]
ModelConfig = dict[str, Any]

_HEAD_SIZE = 128

_MAX_SIZE = 2**17
_MAX_COUNTS = {"num_layers": 512, "vace_layers": 512, "num_res_blocks": 32}
_MAX_LENGTHS = {"dim_mult": 32, "vace_layers": 512}
"""Each of these limits is about ten times what any real model has."""
_ORIGINAL_SIZES = (
    *("dim", "in_dim", "out_dim", "ffn_dim", "freq_dim", "text_dim", "text_len", "patch_size"),
    *("num_heads", "num_layers", "vace_layers", "vace_in_dim"),
)

# fmt: off
_LATENTS_OF_2_2 = {
    "latents_mean": [
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ],
    "latents_std": [
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ],
}
# fmt: on


def check_sizes(model_cls: type | None, config: Mapping[str, Any], title: str) -> None:
    """Refuse a config, in diffusers' naming or the original, that would take all memory or time to build.

    `model_cls` is the class of diffusers' that is to be built from it, if any.
    """
    for name in (*(inspect.signature(model_cls).parameters if model_cls else ()), *_ORIGINAL_SIZES):
        value = config.get(name)
        each = [*value.values()] if isinstance(value, Mapping) else value
        each = each if isinstance(each, (list, tuple)) else [value]
        most = _MAX_COUNTS.get(name, _MAX_SIZE)
        if len(each) > _MAX_LENGTHS.get(name, _MAX_SIZE):
            found = f"{len(each)} items in {name}"
        elif large := [x for x in each if isinstance(x, (int, float)) and x > most]:
            found = f"{name}={large[0]}"
        else:
            continue
        raise InputError(f"{title} declares {found}, far more than any Wan model has; download it again.")


def transformer_config(shapes: Shapes, hints: Sequence[ModelConfig]) -> ModelConfig:
    width, channels, *patch = shapes["patch_embedding.weight"]
    heads = next(filter(None, (_heads(hint, width) for hint in hints)), max(1, width // _HEAD_SIZE))
    config = {
        "patch_size": patch,
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "in_channels": channels,
        "out_channels": shapes["proj_out.weight"][0] // (patch[0] * patch[1] * patch[2]),
        "text_dim": shapes["condition_embedder.text_embedder.linear_1.weight"][1],
        "freq_dim": shapes["condition_embedder.time_embedder.linear_1.weight"][1],
        "ffn_dim": shapes["blocks.0.ffn.net.0.proj.weight"][0],
        "num_layers": _count(shapes, r"blocks\.(\d+)\."),
        "cross_attn_norm": "blocks.0.norm2.weight" in shapes,
    }
    if image := shapes.get("condition_embedder.image_embedder.norm1.weight"):
        config |= {"image_dim": image[0], "added_kv_proj_dim": width}
    if positions := shapes.get("condition_embedder.image_embedder.pos_embed"):
        config["pos_embed_seq_len"] = positions[-2]
    if control := shapes.get("vace_patch_embedding.weight"):
        count, layers = (_count(shapes, rf"{stack}\.(\d+)\.") for stack in ("vace_blocks", "blocks"))
        given = (hint.get("vace_layers") for hint in hints)  # ComfyUI's is their number.
        named = (each for each in given if isinstance(each, Sequence) and len(each) == count)
        evenly = list(range(0, layers, layers // count))[:count]
        fitting = next((each for each in named if max(each) < layers), evenly)
        config |= {"vace_in_channels": control[1], "vace_layers": fitting}
    if "pose_patch_embedding.weight" in shapes:
        own = ("motion_", "face_", "inject_face_")
        hint = next((each for each in hints if "motion_encoder_size" in each), {})
        config |= {name: x for name, x in hint.items() if name.startswith(own)}
        config["latent_channels"] = shapes["pose_patch_embedding.weight"][1]
    return config


def _heads(hint: ModelConfig, width: int) -> int | None:
    """Read the number of heads from a config in the original naming or in diffusers', if it fits `width`."""
    if "num_heads" not in hint:
        heads, size = hint.get("num_attention_heads"), hint.get("attention_head_dim")
        return heads if type(heads) is type(size) is int and heads * size == width else None
    if hint.get("dim", width) != width:
        return None
    if type(heads := hint["num_heads"]) is not int or heads < 1 or width % heads:
        raise ValueError(f"num_heads={heads!r} does not divide the width, {width}")
    return heads


def vae_config(shapes: Shapes, hints: Iterable[ModelConfig]) -> ModelConfig:
    width, channels = shapes["encoder.conv_in.weight"][:2]
    decoder_width = shapes["decoder.conv_out.weight"][1]
    z_dim = shapes["post_quant_conv.weight"][0]
    levels = [f"decoder.up_blocks.{n}" for n in reversed(range(_count(shapes, r"decoder\.up_blocks\.(\d+)")))]
    in_time = [any(re.match(rf"{level}\.upsampler.*time_conv", key) for key in shapes) for level in levels]
    patch = round((channels / 3) ** 0.5)
    config = {
        "base_dim": width,
        "decoder_base_dim": decoder_width,
        "z_dim": z_dim,
        "dim_mult": [shapes[f"{level}.resnets.0.conv1.weight"][0] // decoder_width for level in levels],
        "num_res_blocks": _count(shapes, r"decoder\.up_blocks\.0\.resnets\.(\d+)") - 1,
        "temperal_downsample": in_time[1:],
        "is_residual": "encoder.down_blocks.0.resnets.0.conv1.weight" in shapes,
        "in_channels": channels,
        "out_channels": shapes["decoder.conv_out.weight"][0],
        "patch_size": patch if patch > 1 else None,
        "scale_factor_temporal": 2 ** sum(in_time),
        "scale_factor_spatial": patch * 2 ** (len(levels) - 1),
    }
    fitting = (hint for hint in (*hints, _LATENTS_OF_2_2) if len(hint.get("latents_std", ())) == z_dim)
    return config | {name: x for name, x in next(fitting, {}).items() if name in _LATENTS_OF_2_2}


def _count(keys: Iterable[str], pattern: str) -> int:
    return len({found[1] for key in keys if (found := re.match(pattern, key))})
