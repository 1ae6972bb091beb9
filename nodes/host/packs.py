"""Find the node packs that are installed."""

import functools
from pathlib import Path

from wan_sp.nodes.comfy import folders as comfy_folders


@functools.cache
def is_in_pack(file: str) -> bool:
    path = Path(file).resolve()
    return not _packs().isdisjoint((path, *path.parents))


@functools.cache
def _packs() -> set[Path]:
    """Return each pack's real path. People link them in from elsewhere."""
    folders = (Path(folder) for folder in comfy_folders.plugin_folders())
    return {pack.resolve() for folder in folders if folder.is_dir() for pack in folder.iterdir()}
