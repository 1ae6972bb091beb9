"""ComfyUI's server: its page, Cancel, and the prompt that it is running. A script has no server."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import comfy.model_management as management

from wan_sp.nodes.comfy.objects import Prompt


class Running(NamedTuple):
    prompt: Prompt
    outputs: list[str]
    node: str
    """The id of the node that is executing."""
    prompt_id: str
    workflow: dict[str, Any] | None
    """What ComfyUI's page made the prompt from. Other clients need not send it."""


def _server() -> Any:
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def running() -> Running | None:
    from comfy_execution.utils import get_executing_context  # The plugin must load even if it has moved.

    if (context := get_executing_context()) and (server := _server()):
        for _, prompt_id, prompt, extra, outputs, *_ in server.prompt_queue.get_current_queue_volatile()[0]:
            if prompt_id == context.prompt_id:
                workflow = (extra.get("extra_pnginfo") or {}).get("workflow")
                workflow = workflow if isinstance(workflow, dict) else None
                return Running(prompt, outputs, context.node_id, prompt_id, workflow)
    return None


def is_running(prompt_id: str) -> bool:
    """Whether this prompt has begun and has not ended. Any thread may ask."""
    return any(entry[1] == prompt_id for entry in _server().prompt_queue.get_current_queue_volatile()[0])


def prompt_id() -> str | None:
    from comfy_execution.utils import get_executing_context

    context = get_executing_context()
    return context.prompt_id if context else None


def is_cancelled() -> bool:
    """Whether Cancel was pressed during this prompt.

    Outside a prompt the flag may be left from an earlier one.
    """
    return prompt_id() is not None and management.processing_interrupted()


def check_cancel() -> None:
    if is_cancelled():
        management.throw_exception_if_processing_interrupted()


def on_each_prompt(change: Callable[[Prompt], None]) -> None:
    """Have each prompt that is queued changed in place, before ComfyUI checks it."""

    def handler(request: dict[str, Any]) -> dict[str, Any]:
        change(request.get("prompt", {}))
        return request

    if server := _server():
        server.add_on_prompt_handler(handler)


def on_post(path: str, handler: Callable[[Any], Awaitable[Any]]) -> None:
    """Have an aiohttp handler answer the page's POST requests to this path."""
    if server := _server():
        server.routes.post(path)(handler)


def send_event(name: str, data: dict[str, Any]) -> None:
    """Send an event to the client that queued the prompt."""
    server = _server()
    server.send_sync(name, data, server.client_id)


def send_progress_text(node: str, text: str) -> None:
    """Send a node's text, in ComfyUI's own way, to the client that queued the prompt."""
    server = _server()
    server.send_progress_text(text, node, server.client_id)


def node_class(kind: str) -> Any:
    return sys.modules["nodes"].NODE_CLASS_MAPPINGS[kind]


def is_built_in(kind: str) -> bool:
    """Whether it is one of ComfyUI's extra nodes, which it loads from their paths as it does a pack's."""
    return getattr(node_class(kind), "RELATIVE_PYTHON_MODULE", "").startswith("comfy_extras.")


def is_lazy(kind: str, name: str) -> bool:
    """Whether this kind of node may leave this input unevaluated, as a switch does."""
    from comfy_execution.graph import get_input_info  # It imports every node, which only a server has done.

    options = get_input_info(node_class(kind), name)[2]
    return options is None or bool(options.get("lazy"))  # A dynamic input is not listed, and may be lazy.
