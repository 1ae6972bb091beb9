"""Say on our nodes, and in the console, what the workers are doing."""

import logging
from collections.abc import Sequence

import torch

from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.host import prompt_graph
from wan_sp.nodes.host.gpus import summary_of, why_alone

logger = logging.getLogger(__name__)

_EVENT = "wan-sp.status"
"""What `web/runs.js` listens for."""
ON_ONE_GPU = "On one GPU, as in stock ComfyUI."


class Status:
    """The text on the node that is executing now. It can be set in later prompts, which reuse its output.

    A line that ends in "..." tells of work that is under way. The page drops it when the prompt ends.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        """Begin. A node with a single device says so at once."""
        now = comfy_server.running()
        is_listed = now is not None and now.node in now.prompt  # One that another node has made is not.
        self._signature = prompt_graph.signatures(now.prompt)(now.node) if now and is_listed else None
        self._file = prompt_graph.file_behind(now.prompt, now.node) if now else None
        self._devices = devices
        self._notices = [why_alone(devices[0])] if len(devices) == 1 else []
        if self._notices:
            self.show()
            logger.warning("wan-sp: %s", *self._notices)

    def show(self, *lines: str) -> None:
        if now := comfy_server.running():
            signature = prompt_graph.signatures(now.prompt)
            needed = prompt_graph.sure_to_run(now.prompt, now.outputs, lambda *_: False)
            for node in prompt_graph.ids_of(now.prompt, *prompt_graph.USERS_OF_SETTINGS):
                if node in needed and signature(node) == self._signature:
                    self._send(now, node, [*lines, *self._notices])

    def _send(self, now: comfy_server.Running, node: str, lines: list[str]) -> None:
        """Send a node's lines as progress text, except to the page, which would show that in any tab."""
        if now.workflow is None:
            comfy_server.send_progress_text(node, "\n".join(lines))
            return
        run = {"prompt_id": now.prompt_id, "workflow_id": now.workflow.get("id")}
        status = {"file": self._file and self._file.name, "lines": lines, "notices": self._notices}
        comfy_server.send_event(_EVENT, {**run, "node": node, **status})

    def show_in_use(self, *choices: str) -> None:
        self.show(self.in_use(*choices))

    def in_use(self, *choices: str, ranks: int | None = None) -> str:
        """Return a line such as "2 x RTX 4090, replicate, sage", of all the ranks or the first few."""
        return ", ".join([summary_of(self._devices[:ranks]), *choices])

    def say(self, *lines: str) -> None:
        """Show these lines, and log them as one."""
        self.show(*lines)
        logger.info("wan-sp: %s", " | ".join([*lines, self._file.name] if self._file else lines))
