"""Import ComfyUI in a worker, with the flags of the process that started it.

ComfyUI reads its flags as it is imported, so this module must be importable without it.
"""

import importlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wan_sp.nodes.mirror.tensors import TensorPayload
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.sp_backend.quiet import quiet
from wan_sp.weights.fingerprint import Fingerprint, check_unchanged


class Recipe(NamedTuple):
    """All that a worker needs to load a model."""

    flags: bytes
    """ComfyUI's arguments, pickled, since they hold its classes."""
    loader: bytes
    tensors: dict[int, TensorPayload]
    """Any that the loader holds."""
    files: Sequence[Path]
    fingerprint: Fingerprint
    reserved_bytes: int


def load(worker: Worker, recipe: Recipe) -> Any:
    """Load a model from the very files that ComfyUI's process saw, also when it is loaded again."""
    worker.memory.reserved = recipe.reserved_bytes
    check_unchanged(recipe.files, recipe.fingerprint)
    with quiet():  # ComfyUI's own process has said it all already.
        import_comfyui(recipe.flags, worker.mesh.device)
        model = importlib.import_module("wan_sp.nodes.worker.runner").RankModel(worker, recipe)
    check_unchanged(recipe.files, recipe.fingerprint)
    return model


def import_comfyui(flags: bytes | None, device: torch.device) -> None:
    """Import ComfyUI, to run on `device`. With no flags it takes its defaults."""
    args = importlib.import_module("comfy.cli_args").args
    own = {"cpu": device.type == "cpu", "gpu_only": False, "highvram": False}  # We place the weights.
    vars(args).update(pickle.loads(flags) if flags else {}, **own)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    importlib.import_module("comfy.sd")  # It imports every model.
