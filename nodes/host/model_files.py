"""Tell from its header what a model's or a VAE's file holds, and answer the page when it asks."""

import asyncio
import mmap
from collections.abc import Iterable
from typing import Any

from aiohttp import web

from wan_sp.nodes import families
from wan_sp.nodes.comfy import folders as comfy_folders
from wan_sp.nodes.families import h3, wan
from wan_sp.nodes.host.prompt_graph import ModelFile
from wan_sp.sp_backend.errors import InputError


def _model_family(shapes: wan.Shapes) -> str | None:
    family = families.family_in(shapes)
    return family.name if family else None


def _vae_family(shapes: wan.Shapes) -> str | None:
    """Name the family of a VAE that is split without a tiled node."""
    if "decoder.transformer_blocks.0.scale1" in shapes:
        return h3.H3.name
    return wan.WAN.name if wan.is_vae(shapes) else None


_FOLDERS = {"diffusion_models": _model_family, "checkpoints": _model_family, "vae": _vae_family}
"""What names a file's family, as `web/families.js` does, in each folder of models."""


async def answer(request: Any) -> Any:
    """Answer a JSON list of "folder/name" with the family of each."""
    try:
        files = await request.json()
    except ValueError:
        files = None
    if not isinstance(files, list) or not all(isinstance(file, str) for file in files):
        raise web.HTTPBadRequest(text='Send a JSON list of "folder/name".')
    return web.json_response(await asyncio.to_thread(_families_of, files))


def _families_of(files: Iterable[str]) -> dict[str, str | None]:
    """Return the family of each "folder/name", or None for a file of no family.

    Files that ComfyUI does not list are left out, and so are those with no header that can be read.
    """
    listed = {f"{folder}/{name}" for folder in _FOLDERS for name in comfy_folders.file_names(folder)}
    found = {}
    for file in listed.intersection(files):
        folder, _, name = file.partition("/")
        if (shapes := _shapes_in(ModelFile(folder, name))) is not None:
            found[file] = _FOLDERS[folder](shapes)
    return found


def wan_latent_channels(file: ModelFile) -> int | None:
    """Return how many channels the latents of a Wan model or VAE have, or None for any other file."""
    shapes = _shapes_in(file) or {}
    return wan.latent_channels(shapes) if _FOLDERS[file.folder](shapes) == wan.WAN.name else None


def _shapes_in(file: ModelFile) -> wan.Shapes | None:
    """Read the tensors' shapes from a file's header."""
    from wan_sp.weights import headers

    try:
        path = comfy_folders.file_path(*file)
        with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            parse = headers.gguf_header if data[:4] == b"GGUF" else headers.safetensors_header
            return {key: entry.shape for key, entry in parse(data).entries.items()}
    except (InputError, OSError, ValueError):  # It is a torch file, or is still being downloaded.
        return None
