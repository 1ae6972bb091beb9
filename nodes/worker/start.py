"""Import ComfyUI in a worker, with the flags of the process that started it, and load a model."""

import importlib
import sys

from wan_sp.nodes.comfy.flags import import_comfyui
from wan_sp.nodes.protocol import Recipe, Runner
from wan_sp.sp_backend.imports import importing_for_good
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.sp_backend.quiet import quiet
from wan_sp.weights.fingerprint import check_unchanged

_RUNNER = "wan_sp.nodes.worker.runner"


def prepare(worker: Worker, flags: bytes) -> None:
    """Import ComfyUI, and our code that runs its models, unless this worker has them."""
    if _RUNNER not in sys.modules:
        with quiet(), importing_for_good():  # ComfyUI's own process has said it all already.
            import_comfyui(flags, worker.mesh.device)
            importlib.import_module(_RUNNER)


def load(worker: Worker, recipe: Recipe) -> Runner:
    """Load a model from the very files that ComfyUI's process saw, also when it is loaded again."""
    worker.memory.reserved = recipe.reserved_bytes
    check_unchanged(recipe.files, recipe.fingerprint)
    prepare(worker, recipe.flags)
    from wan_sp.nodes.worker.runner import RankModel  # It imports ComfyUI, so it comes after the flags.

    with quiet():
        model = RankModel(worker, recipe)
    check_unchanged(recipe.files, recipe.fingerprint)
    return model
