"""Read a Wan transformer's file as the state dict that ComfyUI expects, whatever its names and format."""

import json
from collections.abc import Collection

import torch
from torch import Tensor

from wan_sp.models.loading import configs, diagnosis
from wan_sp.models.loading.file_kinds import checked_prefix
from wan_sp.models.loading.key_mapping import transformer_name
from wan_sp.models.loading.quantization import named_formats, split_formats
from wan_sp.nodes.comfy.attributes import (
    FILE_PREFIX,
    QUANTIZATION_METADATA,
    QUANTIZATION_SUFFIX,
    SCALED_FP8_KEY,
)
from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.nodes.families import WAN, family_in
from wan_sp.nodes.families.wan import ALWAYS_USED, WITH_A_LEADING_ONE
from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError
from wan_sp.weights.files import MappedStateDict


def read_state_dict(stored: MappedStateDict) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the transformer's tensors under their original names, and the metadata that goes with them."""
    prefix = wan_prefix(stored)
    _check_sizes(stored, prefix)
    is_diffusers = f"{prefix}blocks.0.scale_shift_table" in stored.tensors

    def renamed(key: str) -> str:
        key = key.removeprefix(prefix)
        return transformer_name(key, original=True) if is_diffusers else key

    metadata = dict(stored.metadata)
    if QUANTIZATION_METADATA in metadata:
        layers = stored.json_metadata(QUANTIZATION_METADATA, "layers").items()
        notes = {renamed(name.removeprefix(FILE_PREFIX)): x for name, x in layers}
        metadata[QUANTIZATION_METADATA] = json.dumps({"layers": notes})
    is_marked = QUANTIZATION_METADATA in metadata or any(
        key.endswith((SCALED_FP8_KEY, QUANTIZATION_SUFFIX)) for key in stored.tensors
    )
    tensors = stored.tensors if is_marked and not stored.ggml_types else _with_lazy_weights(stored, prefix)
    own = {renamed(key): x for key, x in tensors.items() if key.startswith(prefix) or key == SCALED_FP8_KEY}
    own |= {key: x[None] for key, x in own.items() if key.endswith(WITH_A_LEADING_ONE) and x.ndim == 2}
    return own, metadata


def wan_prefix(stored: MappedStateDict) -> str:
    """Return the prefix of a Wan transformer's keys, or refuse the file by what it holds instead."""
    if (family := family_in(stored.tensors)) and family is not WAN:
        raise InputError(
            f"{stored.name} holds {family.name}, and this loader reads only Wan; load it with the stock "
            "loader, followed by Use All GPUs."
        )
    return checked_prefix(stored, "transformer")


def _check_sizes(stored: MappedStateDict, prefix: str) -> None:
    configs.check_sizes(None, stored.json_metadata("config", "transformer"), stored.name)
    key = f"{prefix}patch_embedding.weight"
    shape = stored.ggml_types[key][1] if key in stored.ggml_types else stored.tensors[key].shape
    if len(shape) != 5:
        raise diagnosis.flat_patch_embedding(stored.name, tuple(shape))


def _with_lazy_weights(stored: MappedStateDict, prefix: str) -> dict[str, Tensor]:
    """Wrap the quantized weights that ComfyUI cannot read: GGUF's, and those whose scales it would ignore."""
    tensors, formats = split_formats(stored, prefix)
    for key, stored_as in formats.items():
        is_plain = stored_as.is_cast
        tensors[key] = stored.tensors[key] if is_plain else LazyWeight(tensors[key], torch.float16, stored_as)
    return tensors


def check_fit(stored: MappedStateDict, missing: Collection[str], unused: Collection[str]) -> None:
    """Refuse a file that lacks weights which every forward uses, or has layers that would be left out."""
    if variant := diagnosis.variant_in(unused):
        raise UnsupportedError(
            f"{stored.name} has layers of a variant of Wan ({variant}) that ComfyUI does not read from this "
            "file; use ComfyUI's own files of that variant."
        )
    if needed := [key for key in missing if key.startswith(ALWAYS_USED)]:
        raise not_whole(stored, f"its {needed[0]!r} is missing")


def not_found(stored: MappedStateDict, error: KeyError) -> WanSPError:
    """Explain a failed lookup in ComfyUI's loader: of a tensor, or of a format that it does not know."""
    if formats := named_formats(stored).intersection(error.args):
        return UnsupportedError(
            f"{stored.name} is quantized with {formats.pop()}, which this version of ComfyUI does not read; "
            "update ComfyUI, or use an fp8, int8 or GGUF file."
        )
    return not_whole(stored, f"its {error} is missing")


def not_whole(stored: MappedStateDict, why: str) -> InputError:
    return InputError(
        f"{stored.name} is not a Wan transformer that ComfyUI can run, since {why}; check that it is whole."
    )
