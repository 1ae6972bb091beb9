"""Count the work of the other families' VAEs at their real sizes, on the meta device."""

from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

import torch

from testbed.comfyui.family_cost import DTYPE, META, int8_as_one_kernel, quantize_blocks

# isort: split
from testbed.comfyui import vae_models
from testbed.comfyui.templates import LTX_TILES
from wan_sp.nodes.comfy import vae_tiles
from wan_sp.nodes.comfy.memory import management
from wan_sp.nodes.families.family import linear_layers
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.counting import InferenceWorkCounter, Work


class Call(NamedTuple):
    work: Work
    peak: int
    """Bytes of activations."""
    result: torch.Tensor


class Decode(NamedTuple):
    """A VAE's decode. One that is not tiled has one tile."""

    tiles: Sequence[Call]
    sizes: tuple[int, ...]
    """The values of each tile's latents, by which tiles are dealt to the ranks."""
    blend: Call
    """Its result is the frames."""
    weights: int
    """Their bytes."""
    linear_layers: int
    is_int8: bool


def weight_bytes(module):
    """Return the bytes of a module's weights as they are stored."""
    return sum(x.nbytes for x in module.state_dict().values())


def _counted(function, *args):
    with torch.inference_mode(), int8_as_one_kernel(), InferenceWorkCounter() as counter:
        result = function(*args)
    return Call(counter.work, counter.peak, result)


def _ltx_tiles(vae):
    """Return the template's tiles in latents, as the node VAEDecodeTiled gives them to the VAE."""
    space, time = vae.spacial_compression_decode(), vae.temporal_compression_decode()
    side, overlap, frames, frames_overlap = LTX_TILES.values()
    in_space = {"tile_x": side // space, "tile_y": side // space, "overlap": overlap // space}
    return in_space | {"tile_t": frames // time, "overlap_t": frames_overlap // time}


def decode_of(family, latents):
    """Trace the decode as this family's template calls it, in the tiles that the workers would list."""
    with META:
        vae = vae_models.load(getattr(vae_models, family)(is_real=True), device=META, dtype=DTYPE)
    method, arguments = ("decode_tiled", _ltx_tiles(vae)) if family == "ltx" else ("decode", {})
    model, latents = vae.first_stage_model, latents[:, : vae.latent_channels]  # Any others are conditions.
    if is_int8 := family == "h3":
        quantize_blocks(model.decoder.transformer_blocks, "int8")
    with (
        mock.patch.multiple(management, load_models_gpu=mock.DEFAULT, get_total_memory=lambda **_: 24 * GIB),
        vae_tiles.working_on(META),
    ):
        if vae_tiles.has_tiles(vae, method):
            with torch.inference_mode():
                loop = vae_tiles.TileLoop(vae, method, latents, arguments)
            by_shape = {x.input.shape: x for x in loop.tiles}
            by_shape = {shape: _counted(*tile) for shape, tile in by_shape.items()}
            tiles = [by_shape[x.input.shape] for x in loop.tiles]
            sizes = tuple(x.input.numel() for x in loop.tiles)
            blend = _counted(loop.blend, META, (x.result for x in tiles))
        else:
            tiles, sizes = [_counted(model.decode, latents)], (latents.numel(),)
            blend = _counted(lambda x: vae.process_output(x.float()).movedim(1, -1), tiles[0].result)
    return Decode(tiles, sizes, blend, weight_bytes(model), len(linear_layers(model.decoder)), is_int8)


def ltx_upscale(latents):
    """Return the work of doubling the width and height of LTX's latents."""
    upscaler, _ = vae_models.ltx_upscaler(is_real=True)
    return _counted(upscaler.to(DTYPE), latents).work
