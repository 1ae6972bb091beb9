"""Find and import ComfyUI, for a command that runs outside it."""

import sys
from pathlib import Path

import torch

from wan_sp.sp_backend.errors import InputError

_MARK = "comfy/model_patcher.py"


def find_comfyui(given: Path | None) -> Path | None:
    """Return ComfyUI's folder: the given one, or else the one that we are run from or installed in."""
    if given and not (given / _MARK).is_file():
        raise InputError(f"{given} is not ComfyUI's folder; give --comfyui the one that holds main.py.")
    clones = Path(sys.argv[0]).absolute(), Path(__file__).parents[1]  # The second has no link in its path.
    around = (clone.parent.parent for clone in clones)
    folders = (given, Path(), Path("ComfyUI"), *around, *map(Path, sys.path))
    return next((x.absolute() for x in folders if x and (x / _MARK).is_file()), None)


def start_comfyui(folder: Path | None, device: torch.device) -> str | None:
    """Import ComfyUI, as workers that start afterwards will. Return why that cannot be done, or None."""
    if folder is None:
        return "no ComfyUI was found; name its folder with --comfyui"
    from wan_sp.nodes.comfy.flags import import_comfyui

    sys.path.insert(0, str(folder))
    try:
        import_comfyui(None, device)
    except ImportError as error:
        return f"this is not ComfyUI's Python ({error})"
    return None
