"""ComfyUI's models that the selftest builds, one of each family, and the shapes of their inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from wan_sp.tools.measure.case import Case

_HEAD_WIDTH = 128
_MAX_HEADS = 16
"""Of the other families. That is HunyuanVideo's number, and it keeps their files quick to make."""
_SOUND_STEPS = 51


class Specimen(NamedTuple):
    name: str
    network: str
    """Its class, under `comfy.ldm`."""
    config: Mapping[str, Any]
    latents: Sequence[Sequence[int]]
    """The shape of the video's, and of the sound's if it has any."""
    text_width: int
    conditioning: Mapping[str, Any] = {}
    """What its text encoder adds to a prompt."""
    has_header: bool = False
    """Whether ComfyUI reads the config from the file's metadata."""


def wan(case: Case) -> Specimen:
    heads = case.transformer["num_attention_heads"]
    config = {"dim": heads * _HEAD_WIDTH, "ffn_dim": case.transformer["ffn_dim"]}
    config |= {"num_heads": heads, "num_layers": case.transformer["num_layers"]}
    return Specimen("Wan", "wan.model.WanModel", config, [(1, 16, *case.latents)], 4096)


def other_families(case: Case) -> Iterator[Specimen]:
    """Yield the other families' models. Each has as many video tokens as Wan."""
    heads = min(case.transformer["num_attention_heads"], _MAX_HEADS)
    width, (frames, rows, columns) = heads * _HEAD_WIDTH, case.latents
    grid, blocks = (frames, rows // 2, columns // 2), case.transformer["num_layers"]

    ltx: dict[str, Any] = {"num_layers": blocks, "num_attention_heads": heads}
    ltx |= {"attention_head_dim": _HEAD_WIDTH, "cross_attention_dim": width, "caption_channels": width}
    padded = {"attention_mask": (torch.arange(case.text_tokens) < case.text_tokens - 2).long()[None]}
    yield Specimen("LTXV", "lightricks.model.LTXVModel", ltx, [(1, 128, *grid)], width, padded, True)

    ltx = ltx | {"audio_num_attention_heads": heads, "audio_cross_attention_dim": width // 2}
    ltx |= {"connector_num_attention_heads": heads, "connector_num_layers": 1}
    ltx |= {"audio_connector_attention_head_dim": _HEAD_WIDTH // 2, "rope_type": "split"}
    ltx |= {"use_middle_indices_grid": True, "apply_gated_attention": True, "cross_attention_adaln": True}
    ltx |= {"caption_proj_before_connector": True, "caption_projection_first_linear": False}
    latents, raw = [(1, 128, *grid), (1, 8, _SOUND_STEPS, 16)], {"unprocessed_ltxav_embeds": True}
    yield Specimen("LTX-2.3", "lightricks.av_model.LTXAVModel", ltx, latents, width * 3 // 2, raw, True)

    h3 = {"hidden_size": width, "num_attention_heads": heads, "ffn_hidden_size": 3 * width}
    h3 |= {"num_layers": blocks, "token_refiner_num_layers": 1, "time_embed_dim": 8, "adaln_curve_grid": 17}
    latents = [(1, 24, *case.latents), (1, 32, 2, _SOUND_STEPS)]
    yield Specimen("MiniMax H3", "minimax.model.MiniMaxH3Model", h3, latents, 5120)

    hunyuan: dict[str, Any] = {"hidden_size": width, "num_heads": heads, "mlp_ratio": 4.0, "qkv_bias": True}
    hunyuan |= {"depth": blocks, "depth_single_blocks": 0, "axes_dim": [16, 56, 56], "theta": 256}
    hunyuan |= {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "context_in_dim": 3584}
    hunyuan |= {"vec_in_dim": None, "vision_in_dim": 1152, "use_cond_type_embedding": True}
    hunyuan |= {"guidance_embed": False, "byt5": False, "meanflow": False, "meanflow_sum": True}
    network, pooled = "hunyuan_video.model.HunyuanVideo", {"pooled_output": None}
    yield Specimen("HunyuanVideo 1.5", network, hunyuan, [(1, 32, *grid)], 3584, pooled)
