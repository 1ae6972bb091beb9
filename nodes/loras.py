"""Convert ComfyUI's weight patches to LoRA deltas.

ComfyUI has already read the files and matched the keys.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from wan_sp.models.loading.key_mapping import transformer_name
from wan_sp.models.loading.lora_files import LoraDelta, LoraDeltas
from wan_sp.nodes import comfy_compat
from wan_sp.nodes.patcher import refuse
from wan_sp.sp_backend.errors import InputError

logger = logging.getLogger(__name__)

PREFIX = "diffusion_model."


def check_new(patches: Mapping[Any, Any], strength_model: float, header: Mapping[str, Tensor]) -> None:
    """Check one LoRA as a node adds it. As in stock, parts that do not fit are left out."""
    fits = {}
    for key, patch in patches.items():
        if not isinstance(key, str):
            refuse(f"A patch to a part of the weight {key[0]!r}")
        if (weight := header.get(key.removeprefix(PREFIX))) is not None:
            fits[key] = _change(1.0, patch, strength_model).fits(weight.shape)
    if misfits := [key for key, fit in fits.items() if not fit]:
        if 2 * len(misfits) >= len(fits):
            raise InputError("This LoRA is for a model of another size; use one made for this Wan model.")
        logger.warning(
            "wan-sp: %d weights of a LoRA do not fit, such as %r; the rest are applied.",
            *(len(misfits), misfits[0]),
        )


def changes_of(patches: Mapping[str, Sequence[Any]], header: Mapping[str, Tensor]) -> LoraDeltas:
    """Convert all of a patcher's patches, keyed by diffusers' parameter names."""
    changes = {}
    for key, entries in patches.items():
        name = key.removeprefix(PREFIX)
        if name not in header:
            refuse(f"A patch to {key!r}")
        if not name.endswith((".weight", ".bias")):
            continue  # Stock takes a patch to a modulation table, but never applies it.
        each = (_change(*entry) for entry in entries)
        if fitting := [change for change in each if change.fits(header[name].shape)]:
            changes[transformer_name(name)] = fitting
    return changes


def _change(strength: float, patch: Any, strength_model: float, *adjustments: object) -> LoraDelta:
    if isinstance(patch, list) or strength_model != 1.0:
        refuse("Merging models")
    if any(each is not None for each in adjustments):
        refuse("A patch with an offset or a function")
    if type(patch) is comfy_compat.LoRAAdapter:
        up, down, alpha, *extras = patch.weights
        for kind, extra in zip(("Tucker", "DoRA", "reshaping"), extras, strict=False):
            if extra is not None:
                refuse(f"A {kind} LoRA")
        return LoraDelta(_matrix(up), _matrix(down), strength * (1.0 if alpha is None else alpha / len(down)))
    if not isinstance(patch, tuple):
        refuse(f"A {type(patch).__name__}")
    kind, (diff, *options) = patch if len(patch) == 2 else ("diff", patch)
    if kind != "diff" or any(option.get("pad_weight") for option in options):
        refuse(f"A weight patch of the kind {'padded diff' if kind == 'diff' else kind!r}")
    return LoraDelta(diff, scale=strength)


def _matrix(x: Tensor) -> Tensor:
    """Flatten to 2D, keeping the same object if it can: `LoraSync` knows sent tensors by identity."""
    return x if x.ndim == 2 else x.flatten(1)
