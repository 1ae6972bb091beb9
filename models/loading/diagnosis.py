"""Tell from the names of a file's tensors what it holds, so that a refusal can name it."""

import re
from collections.abc import Collection, Mapping, Sequence

from torch import nn

from wan_sp.models.loading.lora_files import is_adapter_key
from wan_sp.sp_backend.errors import UnsupportedError

# Each table maps a part of a key that only such files have, as a regular expression, to a name.
_VARIANTS = {
    r"face_adapter\.fuser_blocks": "Animate",  # Under its original names. We run diffusers' Animate.
    r"casual_audio_encoder": "S2V",
    r"audio_proj\.audio_proj_glob_1|audio_cross_attn_wrapper": "HuMo",
    r"audio_proj\.proj1|audio_cross_attn": "MultiTalk or InfiniteTalk",
    r"control_adapter": "Fun Camera",
    r"patch_embedding_mask": "SCAIL-2",
    r"patch_embedding_pose": "SCAIL",
    r"patch_embedding_global|music_injector": "WanDancer",
    r"ref_conv": "Fun Control with a reference image",
    r"audio_proj|audio_injector": "driven by audio",
}
_PARTS = {
    r"vace_blocks|vace_patch_embedding": "a VACE module without its base model",
    r"audio_proj\.proj1": "a MultiTalk or InfiniteTalk module without its base model",
    r"controlnet_patch_embedding": "a Uni3C ControlNet",
    r"encoder\.block\.0|enc\.blk\.0|token_embedding": "a text encoder",
    r"vision_model": "an image encoder",
}
_QUANTIZERS = {
    r"weight\._data": "quanto",
    r"bitsandbytes__[a-z0-9]+|SCB": "bitsandbytes",
    r"_weight_qdata": "torchao",
    r"wscales": "Nunchaku (SVDQuant)",
    r"qweight": "GPTQ or AWQ",
    r"quantized_weight_values": "FourOverSix (LongLive's NVFP4)",
}

_HARMLESS = re.compile(r"^rope\.|\.attn2\.(add_[kv]_proj|norm_added_k)\.")
"""The rotary table is computed, and the image's keys and values have no input without an image embedder."""
_OPTIONAL = re.compile(r"^(vace_|pose_patch_embedding\.|face_(adapter|encoder)\.)|\.time_conv\.")
"""Layers for which a model that lacks them has no attribute at all."""


def variant_in(keys: Collection[str]) -> str | None:
    """Name the variant of Wan whose own layers are among `keys`, if we do not run it."""
    return _first_match(_VARIANTS, keys)


def part_in(keys: Collection[str]) -> str | None:
    """Name what a file holds that is no whole transformer or VAE, if it is often mistaken for one."""
    return _first_match(_PARTS, keys)


def quantizer_in(keys: Collection[str]) -> str | None:
    """Name the library that quantized a file, if we do not read its format."""
    return _first_match(_QUANTIZERS, keys)


def flat_patch_embedding(title: str, shape: Sequence[int]) -> UnsupportedError:
    return UnsupportedError(
        f"{title} has a {len(shape)}-D patch embedding, of shape {shape}, where Wan's convolution "
        "has a 5-D weight; use a conversion of this model for ComfyUI or diffusers."
    )


def why_needed(model: nn.Module, name: str) -> str | None:
    """Return why a tensor that `model` has no place for cannot be ignored, or None if it can."""
    # Some tools leave a LoRA in the file after merging it.
    if _HARMLESS.search(name) or is_adapter_key(name):
        return None
    owner, rest = model, name.split(".")
    while rest and (child := dict(owner.named_children()).get(rest[0])) is not None:
        owner, rest = child, rest[1:]
    part = rest[0] if rest else ""
    if isinstance(owner, nn.ModuleList) and part.isdecimal():
        return "more blocks than its config says"
    if next(owner.children(), None) is None or part in dict(owner.named_parameters(recurse=False)):
        return "tensors that change a layer in a way that we do not know"  # A scale, say.
    if _OPTIONAL.search(name) or vars(owner).get(part, ...) is None:
        return "layers that its config leaves out"
    return None


def _first_match(table: Mapping[str, str], keys: Collection[str]) -> str | None:
    dotted = "\n".join(f".{key}." for key in keys)
    return next((name for mark, name in table.items() if re.search(rf"\.({mark})\.", dotted)), None)
