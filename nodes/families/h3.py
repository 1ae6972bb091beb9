"""MiniMax H3."""

from collections.abc import Mapping
from typing import Any

from wan_sp.nodes.families.family import AttentionNames, Family


def _tokens(keywords: Mapping[str, Any]) -> int:
    return getattr((keywords.get("minimax_payload") or {}).get("layout"), "seq_len", 0)


H3 = Family(
    "MiniMax H3",
    "comfy.ldm.minimax.model",
    mark="video_patch_proj.weight",
    after_exchange=["mlp"],
    self_attention=AttentionNames("attn", "heads", ["qkv_proj"]),
    before_sampling=["condition_proj", "token_refiner"],
    tokens=_tokens,
    whole_widths=1,
)
