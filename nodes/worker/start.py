"""Import ComfyUI in a worker, with the flags of the process that started it, and load a model."""

from wan_sp.nodes.comfy.flags import import_comfyui
from wan_sp.nodes.protocol import Recipe, Runner
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.sp_backend.quiet import quiet
from wan_sp.weights.fingerprint import check_unchanged


def load(worker: Worker, recipe: Recipe) -> Runner:
    """Load a model from the very files that ComfyUI's process saw, also when it is loaded again."""
    worker.memory.reserved = recipe.reserved_bytes
    check_unchanged(recipe.files, recipe.fingerprint)
    with quiet():  # ComfyUI's own process has said it all already.
        import_comfyui(recipe.flags, worker.mesh.device)
        from wan_sp.nodes.worker.runner import RankModel  # It imports ComfyUI, so it comes after the flags.

        model = RankModel(worker, recipe)
    check_unchanged(recipe.files, recipe.fingerprint)
    return model
