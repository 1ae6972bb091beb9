"""Tell from the names of its tensors whether a file holds a Wan transformer or VAE, and if not, what."""

from typing import Literal, get_args

from wan_sp.models.loading import diagnosis
from wan_sp.models.loading.key_mapping import prefix_of
from wan_sp.models.loading.lora_files import is_lora
from wan_sp.sp_backend.errors import InputError
from wan_sp.weights.files import MappedStateDict
from wan_sp.weights.torch_files import unreadable_quantization

Kind = Literal["transformer", "VAE"]


def checked_prefix(stored: MappedStateDict, kind: Kind) -> str:
    """Return the prefix of the model's keys, or refuse the file by what it holds instead."""
    prefix = _prefix(stored, kind)
    if quantizer := diagnosis.quantizer_in([key for key in stored.tensors if key.startswith(prefix or "")]):
        raise unreadable_quantization(stored.name, quantizer)
    if prefix is not None:
        return prefix
    found, remedy = "another architecture", "check which file you gave"
    if is_lora(stored.tensors):
        found, remedy = "a LoRA", "load it as a LoRA, on top of the model that it was made for"
    elif other := next((each for each in get_args(Kind) if _prefix(stored, each) is not None), None):
        found = f"a Wan {other}"
    elif part := diagnosis.part_in(stored.tensors):
        found, remedy = part, f"give a file that holds the whole {kind}"
    raise InputError(f"{stored.name} holds {found}, not a Wan {kind}; {remedy}.")


def _prefix(stored: MappedStateDict, kind: Kind) -> str | None:
    """Find the prefix by a key that every such model has, under its original name or diffusers'."""
    keys = stored.tensors
    if kind == "VAE":
        prefix = prefix_of(keys, "decoder.conv1.weight")
        return prefix_of(keys, "decoder.up_blocks.0.resnets.0.norm1.gamma") if prefix is None else prefix
    prefix = prefix_of(keys, "patch_embedding.weight")
    tables = (f"{prefix}blocks.0.{name}" for name in ("modulation", "scale_shift_table"))
    return prefix if any(key in keys for key in tables) else None
