"""Which of ComfyUI's Wan models we run. The others are refused at the loader."""

from pathlib import Path
from typing import NoReturn

from diffusers import WanTransformer3DModel, WanVACETransformer3DModel

from wan_sp.models.loading.checkpoint import Checkpoint
from wan_sp.models.loading.diagnosis import variant_in
from wan_sp.models.loading.files import open_weights
from wan_sp.models.loading.key_mapping import prefix_of
from wan_sp.nodes import comfy_compat
from wan_sp.sp_backend.errors import UnsupportedError

_KINDS = {
    "WAN21": WanTransformer3DModel,
    "WAN22": WanTransformer3DModel,
    "WAN21_Vace": WanVACETransformer3DModel,
}
"""ComfyUI's classes that we run, and the models of diffusers that have their layers."""


def refuse_file(path: Path, name: str | None = None) -> NoReturn:
    variant = f"a variant of Wan ({name})" if name else "a variant of Wan"
    raise UnsupportedError(
        f"{path.name!r} is {variant} that wan-sp's nodes do not run; use the stock loader."
    )


def check_file(path: Path) -> None:
    """Refuse a variant by name. That includes Animate in any naming, which only pipelines run."""
    keys = open_weights(path).tensors
    name = "Animate" if prefix_of(keys, "pose_patch_embedding.weight") is not None else variant_in(keys)
    if name and prefix_of(keys, "patch_embedding.weight") is not None:
        refuse_file(path, name)


def agree(empty: comfy_compat.EmptyModel, checkpoint: Checkpoint) -> bool:
    """Whether ComfyUI and we read the same model from a file. Its header can override ComfyUI's config."""
    theirs, ours = empty.config, checkpoint.config
    if _KINDS.get(type(empty.model).__name__) is not checkpoint.model_cls:
        return False
    layers, controlled = theirs["num_layers"], theirs.get("vace_layers")
    if (controlled or 0) != len(ours.get("vace_layers", ())):
        return False
    pairs = (
        (theirs["num_heads"], ours["num_attention_heads"]),
        (layers, ours["num_layers"]),
        (theirs["model_type"] == "i2v", ours.get("image_dim") is not None),
        ([*range(0, layers, layers // controlled)] if controlled else [], [*ours.get("vace_layers", ())]),
        ((theirs["eps"], theirs["qk_norm"]), (1e-6, True)),
    )
    return all(a == b for a, b in pairs)
