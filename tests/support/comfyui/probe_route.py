"""A route by which the tests look into the server and its workers."""

import sys

import comfy.model_management
import torch
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS = {}


@PromptServer.instance.routes.post("/probe")
async def probe(request):
    """Not a node: a prompt without our loaders would make ComfyUI drop their models."""
    from wan_sp.sp_backend.pool.pool import Pool

    job, argument = await request.json()
    if job == "loaded in comfyui":
        loaded = comfy.model_management.loaded_models()
        return web.json_response([type(patcher.model).__name__ for patcher in loaded])
    if job == "imported in comfyui":
        return web.json_response(argument in sys.modules)
    if job == "swap torch version":
        before, torch.__version__ = torch.__version__, type(torch.__version__)(argument)
        return web.json_response(before)
    (pool,) = (pool for pool in Pool._shared.values() if pool.pids)
    if job == "replay_log":
        return web.json_response({key: len(each.log) for key, each in pool._objects.items()})
    if job == "has_imported":  # The other jobs' module imports much itself.
        from support.comfyui.imported import has_imported

        return web.json_response(pool.submit(has_imported, argument, local=True).result())
    from support.comfyui import in_workers

    return web.json_response(pool.submit(getattr(in_workers, job), argument, local=True).result())
