"""ComfyUI's VAE object: its loader, its sizes, and what its loading leaves on it.

It is imported at first use, once its names are checked.
"""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import comfy.utils
import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import MANAGED_ATTRIBUTES
from wan_sp.nodes.comfy.objects import VAE, Patcher
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.sp_backend.devices import CPU

if TYPE_CHECKING:
    ModelPatcher = Patcher
    StockVAE = VAE
else:
    ModelPatcher = comfy.model_patcher.ModelPatcher
    StockVAE = comfy.sd.VAE

TILE_OPTIONS = {"tile_x", "tile_y", "tile_t", "overlap", "overlap_t"}
_SET_BY_PATCHER = re.compile(
    r"device|skip_injection|(dynamic|current|lowvram|model_(loaded|lowvram|offload))\w*"
)
"""The attributes in which a patcher keeps its state on its model."""
_PLACES = ("patcher", "device", "output_device", "size")
"""The attributes of a VAE that each process has for itself."""


def load(path: Path) -> VAE:
    """Load a file as Load VAE does."""
    tensors, metadata = comfy.utils.load_torch_file(str(path), return_metadata=True)
    vae = comfy.sd.VAE(sd=tensors, metadata=metadata)
    vae.throw_exception_if_invalid()
    vae.patcher.cached_patcher_init = comfy.sd.load_vae_patcher, (str(path), metadata, None)
    return vae


def as_clips(vae: VAE, pixels: Tensor) -> Tensor:
    """Return an IMAGE as a video VAE's layers get it, but channels-last and still in [0, 1]."""
    pixels = vae.vae_encode_crop_pixels(pixels)
    return pixels if pixels.ndim == 5 else pixels.unsqueeze(0)


def pixel_count(vae: VAE, x: Tensor, encodes: bool) -> int:
    """Return about how many pixels an encode of `x` takes, or a decode gives."""
    if encodes:
        return math.prod(x.shape[:-1])
    return x[:, 0].numel() * vae.spacial_compression_decode() ** 2 * (vae.temporal_compression_decode() or 1)


def tile_bytes(vae: VAE, x: Tensor, encodes: bool, arguments: Mapping[str, Any]) -> int:
    """Return ComfyUI's estimate of the activations of one tile, given a tiled method's arguments."""
    if encodes:
        x = x.movedim(-1, 1)
        x = x.transpose(0, 1).unsqueeze(0) if vae.latent_dim == 3 and x.ndim == 4 else x
    side = max(arguments.get("tile_x") or 0, arguments.get("tile_y") or 0)
    limits = (arguments.get("tile_t"), side, side)[5 - x.ndim :]
    shape = (
        1,
        x.shape[1],
        *(min(size, limit or size) for size, limit in zip(x.shape[2:], limits, strict=True)),
    )
    return int((vae.memory_used_encode if encodes else vae.memory_used_decode)(shape, vae.vae_dtype))


def tiling_functions() -> list[Callable[..., Any]]:
    return [comfy.utils.tiled_scale, comfy.utils.tiled_scale_multidim]


def has_patches(vae: VAE) -> bool:
    """Whether loading it or calling its layers would apply a node's patches."""
    patcher = vae.patcher
    functions = (
        vars(layer).get(name)
        for layer in vae.first_stage_model.modules()
        for name in ("weight_function", "bias_function")
    )
    return any((patcher.patches, patcher.object_patches, patcher.weight_wrapper_patches, *functions))


def own_attributes(vae: VAE, owner: object) -> dict[str, Any]:
    """Return the attributes of a VAE or of one of its layers, without those that loading has set."""
    if not isinstance(owner, nn.Module):
        return {name: x for name, x in vars(owner).items() if name not in _PLACES}
    is_root = owner is vae.first_stage_model
    return {
        name: x
        for name, x in vars(owner).items()
        if name not in MANAGED_ATTRIBUTES and not (is_root and _SET_BY_PATCHER.fullmatch(name))
    }


def dtype_in_use(vae: VAE, layer: nn.Module, leaf: str, x: Tensor) -> torch.dtype:
    """Return the dtype in which a plain tensor is used. Under dynamic VRAM it is held in the file's."""
    if not x.is_floating_point():
        return x.dtype
    if leaf in ("weight", "bias") and comfy_layers.can_cast(layer):
        return vae.vae_dtype
    return (comfy_layers.model_dtype(layer, leaf) if vae.patcher.is_dynamic() else None) or x.dtype


def set_device(vae: VAE, device: torch.device) -> None:
    """Give a VAE that was made from `own_attributes` the others."""
    vae.device, vae.output_device, vae.size = device, CPU, None
    vae.patcher = ModelPatcher(vae.first_stage_model, device, CPU)


def list_as_loaded(patcher: Patcher) -> None:
    """Put a patcher first on ComfyUI's list of loaded models. `load_models_gpu` would also evict others."""
    loaded = management.LoadedModel(patcher)
    if loaded not in management.current_loaded_models:
        loaded.model_load()
        management.current_loaded_models.insert(0, loaded)
