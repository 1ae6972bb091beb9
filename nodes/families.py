"""What is particular to each family of ComfyUI's models that the nodes serve, and what all have in common."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import nn


def listed_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the members of a model's own lists of layers that are made of linear layers, in their order."""
    members = (member for x in model.children() if isinstance(x, nn.ModuleList) for member in x)
    callable_ones = (x for x in dict.fromkeys(members) if not isinstance(x, nn.ModuleList))
    return [x for x in callable_ones if any(map(linear_layers, x.children()))]


def linear_layers(module: nn.Module) -> list[Any]:
    return list(filter(is_linear, module.modules()))


def is_linear(layer: nn.Module) -> bool:
    return hasattr(layer, "in_features") and hasattr(layer, "out_features") and not any(layer.children())


def _wan_blocks(model: Any) -> list[nn.Module]:
    """Each of VACE's blocks follows one of the others."""
    blocks, controls = [], getattr(model, "vace_layers_mapping", {})
    for index, block in enumerate(model.blocks):
        blocks += [block, model.vace_blocks[controls[index]]] if index in controls else [block]
    return blocks


def _h3_tokens(keywords: Mapping[str, Any]) -> int:
    return getattr((keywords.get("minimax_payload") or {}).get("layout"), "seq_len", 0)


class Family(NamedTuple):
    """A family of models. The defaults assume nothing of it."""

    name: str
    code: str
    """The package or module that has its class."""
    mark: str = ""
    """The name of a weight that only its files have."""
    blocks: Callable[[Any], list[nn.Module]] = listed_blocks
    """Returns the blocks in the order in which they run."""
    after_exchange: Sequence[str] = ()
    """A block's layers that run once its self-attention is over. Then the next block's weights set out."""
    independent: Literal["videos", "passes", "nothing"] = "nothing"
    """What may leave a batch and give the same result: any video, or a guidance pass of only one."""
    heads: str = ""
    """The model's attribute that has its number of heads, if its attention may take the input exchange."""
    before_sampling: Sequence[str] = ()
    """The layers that ComfyUI's own process runs on the prompt, and that need no room in the workers."""
    text_input: tuple[str, str] | None = None
    """The linear layer that takes the text conditioning, and the text encoder that fits it."""
    tokens: Callable[[Mapping[str, Any]], int] = lambda keywords: 0
    """Returns from a forward's keywords how many tokens it has, if references add to the video's."""
    split_widths: int = 12
    whole_widths: int = 0
    """The most values that a block holds beside its feed-forward's, in multiples of the model's width: for
    each of the rank's own tokens, and for each of all the tokens."""


WAN = Family(
    "Wan",
    "comfy.ldm.wan",
    mark="head.modulation",
    blocks=_wan_blocks,
    after_exchange=["cross_attn"],
    independent="videos",
    heads="num_heads",
    text_input=("text_embedding.0", "the UMT5-XXL text encoder, with the type 'wan'"),
)
_LTXV = Family(
    "LTX",
    "comfy.ldm.lightricks.model",
    mark="patchify_proj.weight",
    after_exchange=["attn2"],
    independent="passes",  # It reads the first video's noise mask for all.
    text_input=("caption_projection.linear_1", "the T5-XXL text encoder, with the type 'ltxv'"),
    split_widths=18,  # With a timestep for each token.
    whole_widths=3,  # The rotary table.
)
LTX2 = _LTXV._replace(
    code="comfy.ldm.lightricks.av_model",
    before_sampling=["video_embeddings_connector", "audio_embeddings_connector"],
    text_input=None,
    split_widths=12,
    whole_widths=5,
)
FAMILIES = (
    WAN,
    _LTXV,
    LTX2,
    Family(
        "MiniMax H3",
        "comfy.ldm.minimax.model",
        mark="video_patch_proj.weight",
        after_exchange=["mlp"],
        before_sampling=["condition_proj", "token_refiner"],
        tokens=_h3_tokens,
        whole_widths=1,
    ),
    Family(
        "HunyuanVideo",
        "comfy.ldm.hunyuan_video.model",
        mark="txt_in.individual_token_refiner.blocks.0.norm1.weight",
        after_exchange=["img_mlp", "linear2"],
        independent="videos",
        text_input=("txt_in.input_embedder", "the text encoders of this version of HunyuanVideo"),
        whole_widths=1,
    ),
)
OTHER = Family("another", "comfy", whole_widths=2)
"""Any other of ComfyUI's models. It runs only if its first forward shows that its work divides."""


def family_of(model: nn.Module) -> Family:
    modules = (f"{kind.__module__}." for kind in type(model).__mro__)
    return next((x for module in modules for x in FAMILIES if module.startswith(f"{x.code}.")), OTHER)


def may_be_split(model: nn.Module) -> bool:
    """Whether the workers can build this model, and it has blocks."""
    is_comfyuis = type(model).__module__.startswith(f"{OTHER.code}.")
    return family_of(model) is not OTHER or (is_comfyuis and bool(listed_blocks(model)))


def family_in(keys: Iterable[str]) -> Family | None:
    """Return the family of a file with tensors of these names, under any prefix."""
    dotted = [f".{key}" for key in keys]
    return next((x for x in FAMILIES if any(key.endswith(f".{x.mark}") for key in dotted)), None)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return a model's blocks in the order in which they run."""
    return family_of(model).blocks(model)


def widths_of(model: nn.Module) -> tuple[int, int]:
    """Return a model's width, and that of its feed-forward, whose last layer has the widest input."""
    last = max(linear_layers(blocks_of(model)[0]), key=lambda layer: layer.in_features)
    return last.out_features, last.in_features


def token_counts(model: nn.Module, shape: Sequence[int]) -> tuple[int, int]:
    """Return the tokens in a frame and in a video, for latents of this shape."""
    patch = getattr(model, "patch_size", None) or 1
    sides = (1, patch, patch) if isinstance(patch, int) else (1, 1, 1, *patch)
    counts = [math.ceil(size / side) for size, side in zip(shape[:1:-1], sides[::-1], strict=False)]
    return math.prod(counts[:2]), math.prod(counts)
