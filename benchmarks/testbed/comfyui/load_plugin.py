"""Load each folder given as ComfyUI does at its start, and print what that did, as JSON."""

import asyncio
import json
import logging
import os
import sys
import time
import warnings

sys.path.insert(0, os.environ["COMFYUI_DIR"])

import comfy.cli_args

comfy.cli_args.args.cpu = True

import torch  # noqa: E402

import nodes  # noqa: E402 - it looks for a GPU as it is imported


def settings():
    of_torch = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()
    of_logging = logging.root.level, logging.root.handlers, logging.root.filters
    return repr((os.environ, sys.path, warnings.filters, of_torch, of_logging, torch.get_rng_state().sum()))


async def main():
    logging.basicConfig()
    await nodes.init_public_apis()
    await nodes.load_custom_node(os.path.join(sys.path[0], "comfy_extras", "nodes_wan.py"))  # noqa: PTH118
    for folder in sys.argv[1:]:
        before, modules, start = settings(), set(sys.modules), time.perf_counter()
        report = {"loaded": await nodes.load_custom_node(folder), "seconds": time.perf_counter() - start}
        imported = {name.partition(".")[0] for name in sys.modules.keys() - modules}
        imported -= {*sys.stdlib_module_names, folder.replace(".", "_x_")}
        print(json.dumps({**report, "changed settings": settings() != before, "imported": sorted(imported)}))


asyncio.run(main())
