"""Time prompts in real ComfyUI servers, as work for the runner."""

import re
import uuid
from collections.abc import Callable

from safetensors.torch import load_file

from testbed.comfyui.server import Node, Server
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.measure.runner import Sample, Work


def prompted(graph: Callable[[int], Node], *servers: Server) -> Work:
    """Return work that runs `graph(turn)` in all the servers at once, and takes the slowest's own clock.

    The graph must differ by turn, as by its seed, or ComfyUI would answer from its cache.
    """

    def work(turn: int) -> Sample:
        first, names = servers[0], [uuid.uuid4().hex for _ in servers]
        prompts = (Node("ProbeSave", value=graph(turn), name=name).prompt() for name in names)
        logged, seconds = len(first.log), []
        for server, queued in [(server, server.queue(x)) for server, x in zip(servers, prompts, strict=True)]:
            # Asking often would take a core from the workers, but none from stock.
            messages = server.wait(queued, pause=1)["status"]["messages"]
            seconds.append((messages[-1][1]["timestamp"] - messages[0][1]["timestamp"]) / 1000)
        peak = max(map(float, re.findall(r"peak ([\d.]+) GiB", first.log[logged:])), default=0)
        return Sample(load_file(first.base / "output" / names[0])["value"], max(seconds), int(peak * GIB))

    return work
