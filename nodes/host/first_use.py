"""Import the modules that do the nodes' work, and say what is missing if that fails."""

import importlib
import logging
import sys
from pathlib import Path
from types import ModuleType

import torch

from wan_sp.models.optional_libraries import disable_broken_kernels, last_line, optional_culprit
from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.comfy.used_names import used_by
from wan_sp.nodes.host import packs
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.imports import PreferringFinder


def _is_not_about_comfy_kitchen(record: logging.LogRecord) -> bool:
    """Filter out diffusers' advice to upgrade comfy-kitchen. The version that ComfyUI pins works for us."""
    return "comfy_kitchen" not in record.getMessage()


def module(name: str) -> ModuleType:
    """Import a node's module at first use, so that ComfyUI starts no later for wan-sp."""
    if torch.__version__ < "2.10.dev0":  # requirements.txt leaves torch alone, so pip has not checked.
        raise WanSPError(f"wan-sp needs PyTorch 2.10 or later, not {torch.__version__}; update ComfyUI's.")
    gone = comfy_names.missing(used_by(f"host.{name}"))  # The import would fail as if a library were missing.
    comfy_names.require(gone, "this node", "use the stock loader without it")
    return library(f"wan_sp.nodes.host.{name}")


def library(name: str) -> ModuleType:
    """Import a module, or say which library is missing or broken."""
    logging.getLogger("diffusers.utils.import_utils").addFilter(_is_not_about_comfy_kitchen)
    try:
        # A pack may have put its folder, with a `gguf.py` say, at the front of the path.
        with PreferringFinder([str(x) for x in sys.path if not packs.is_in_pack(str(x))]):
            disable_broken_kernels()
            return importlib.import_module(name)
    except (ImportError, RuntimeError, OSError) as error:  # diffusers raises the second for the others.
        cause = last_line(error)
        if culprit := optional_culprit(error):
            raise WanSPError(
                f"{culprit} is installed but broken ({cause}), and diffusers or transformers imports it; "
                "wan-sp does not need it, so reinstall or uninstall it with ComfyUI's Python, and restart."
            ) from error
        requirements = Path(__file__).parents[2] / "requirements.txt"
        raise WanSPError(
            f"A library that wan-sp needs is missing or too old ({cause}); "
            f'run `python -m pip install -r "{requirements}"` with ComfyUI\'s Python, and restart.'
        ) from error
