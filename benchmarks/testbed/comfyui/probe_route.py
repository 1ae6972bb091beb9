"""A route by which tests and benchmarks look into the server and its workers."""

import pkgutil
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
    if not (pools := [pool for pool in Pool._shared.values() if pool.pids]):
        return web.json_response([None])  # The workers have yet to start.
    (pool,) = pools
    if job == "replay_log":
        return web.json_response({key: len(each.log) for key, each in pool._objects.items()})
    function = pkgutil.resolve_name(job if ":" in job else f"support.comfyui.in_workers:{job}")
    return web.json_response(pool.submit(function, argument, local=True).result())
