"""ComfyUI's own folder, and those of its models and node packs."""

import os
from pathlib import Path

import folder_paths

from wan_sp.sp_backend.errors import InputError

ROOT: str = os.path.dirname(folder_paths.__file__)  # noqa: PTH120 - as the modules' own paths spell it


def file_names(kind: str) -> list[str]:
    """List the files that the stock loader lists, and the GGUF files beside them."""
    found = (folder_paths.recursive_search(x, [".git"])[0] for x in folder_paths.get_folder_paths(kind))
    ggufs = (name for names in found for name in names if name.lower().endswith(".gguf"))
    return sorted({*folder_paths.get_filename_list(kind), *ggufs})


def file_path(kind: str, name: str) -> Path:
    if (path := folder_paths.get_full_path(kind, name)) is None:
        raise InputError(f"There is no {name!r} in models/{kind}; put it there, or choose another file.")
    return Path(path).absolute()


def plugin_folders() -> list[str]:
    return folder_paths.get_folder_paths("custom_nodes")
