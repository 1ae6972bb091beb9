"""Map the key names of Wan's own code, which ComfyUI keeps, to those of diffusers."""

import re
from collections.abc import Collection, Iterable

EXPERTS = ("transformer", "transformer_2")
"""diffusers' names for the high-noise and the low-noise expert."""

_OUTSIDE_BLOCKS = {
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
    "img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}
_IN_ATTENTION = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
}
_IN_BLOCKS = {
    **{f"self_attn.{theirs}": f"attn1.{ours}" for theirs, ours in _IN_ATTENTION.items()},
    **{f"cross_attn.{theirs}": f"attn2.{ours}" for theirs, ours in _IN_ATTENTION.items()},
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
    "before_proj": "proj_in",
    "after_proj": "proj_out",
}
_IN_RESIDUAL = {"residual.0": "norm1", "residual.2": "conv1", "residual.3": "norm2", "residual.6": "conv2"}
_IN_RESIDUAL["shortcut"] = "conv_shortcut"
_IN_NETWORK = {"conv1": "conv_in", "head.0": "norm_out", "head.2": "conv_out"}
_IN_NETWORK |= {"middle.0": "mid_block.resnets.0", "middle.2": "mid_block.resnets.1"}
_IN_NETWORK["middle.1"] = "mid_block.attentions.0"


def prefix_of(keys: Iterable[str], landmark: str) -> str | None:
    """Return the prefix before `landmark`, such as "model.diffusion_model.", or None if no key has it."""
    prefixes = (key.removesuffix(landmark) for key in keys if f".{key}".endswith(f".{landmark}"))
    return min(prefixes, key=len, default=None)


def transformer_name(key: str, original: bool = False) -> str:
    """Translate a transformer's key or layer to diffusers' naming, or with `original`, back."""
    block = re.match(r"(vace_)?blocks\.\d+\.|", key)
    assert block is not None
    table = _IN_BLOCKS if block[0] else _OUTSIDE_BLOCKS
    return block[0] + _renamed(key[block.end() :], {b: a for a, b in table.items()} if original else table)


def vae_names(keys: Collection[str]) -> dict[str, str]:
    """Translate each of a VAE's keys to diffusers' naming."""
    if "quant_conv.weight" in keys:
        return {key: key for key in keys}
    # The 2.1 decoder numbers its layers straight through, and each upsampler ends a level.
    ends = sorted(
        {int(found[1]) for key in keys if (found := re.match(r"decoder\.upsamples\.(\d+)\.resa", key))}
    )
    return {key: _vae_name(key, ends) for key in keys}


def _vae_name(key: str, ends: list[int]) -> str:
    network, _, rest = key.partition(".")
    if network not in ("encoder", "decoder"):
        return _renamed(key, {"conv1": "quant_conv", "conv2": "post_quant_conv"})
    if nested := re.fullmatch(r"(up|down)samples\.(\d+)\.\1samples\.(\d+)\.(.+)", rest):  # 2.2
        way, level, index, leaf = nested.groups()
        is_resampler = leaf.startswith(("resample", "time_conv"))
        rest = f"{way}_blocks.{level}.{f'{way}sampler' if is_resampler else f'resnets.{index}'}.{leaf}"
    elif flat := re.fullmatch(r"upsamples\.(\d+)\.(.+)", rest):
        before = [end for end in ends if end < int(flat[1])]
        layer = f"resnets.{int(flat[1]) - max(before, default=-1) - 1}"
        rest = f"up_blocks.{len(before)}.{'upsamplers.0' if int(flat[1]) in ends else layer}.{flat[2]}"
    else:
        rest = _renamed(rest, {**_IN_NETWORK, "downsamples": "down_blocks"})
    for theirs, ours in _IN_RESIDUAL.items():
        rest = rest.replace(f".{theirs}.", f".{ours}.")
    return f"{network}.{rest}"


def _renamed(key: str, table: dict[str, str]) -> str:
    old = next((old for old in table if f"{key}.".startswith(f"{old}.")), None)
    return table[old] + key.removeprefix(old) if old else key
