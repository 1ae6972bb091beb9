"""Find the other models that the running prompt samples with, such as Wan 2.2's second expert."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from wan_sp.nodes.comfy import folders as comfy_folders
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.comfy.objects import Prompt
from wan_sp.nodes.host import prompt_graph
from wan_sp.sp_backend.errors import InputError
from wan_sp.weights.fingerprint import total_bytes

if TYPE_CHECKING:
    from wan_sp.nodes.host.model import ParallelPatcher

_patchers: "weakref.WeakValueDictionary[str, ParallelPatcher]" = weakref.WeakValueDictionary()
"""By the signatures of the nodes that made them. ComfyUI keeps them for later prompts."""


def register(patcher: "ParallelPatcher") -> None:
    """Note the MODEL that the executing node has made."""
    if (now := comfy_server.running()) and now.node in now.prompt:
        _patchers[prompt_graph.signatures(now.prompt)(now.node)] = patcher


def find() -> tuple["ParallelPatcher | None", Path | None]:
    """Return the next one's patcher, or its file if its node has yet to run. What is unknown is None."""
    if not (now := comfy_server.running()):
        return None, None
    needed = prompt_graph.sure_to_run(now.prompt, now.outputs, comfy_server.is_lazy)
    if (node := prompt_graph.next_model(now.prompt, now.node, needed)) is None:
        return None, None
    if (patcher := _patchers.get(prompt_graph.signatures(now.prompt)(node))) is not None:
        return patcher, None
    return None, _file_behind(now.prompt, node)


def unloaded_files(prompt: Prompt, nodes: Iterable[str]) -> list[Path]:
    """Return the files behind those of these nodes whose MODEL ComfyUI does not have yet."""
    signature = prompt_graph.signatures(prompt)
    files = (_file_behind(prompt, node) for node in nodes if signature(node) not in _patchers)
    return list(dict.fromkeys(filter(None, files)))


def _file_behind(prompt: Prompt, node: str) -> Path | None:
    if file := prompt_graph.file_behind(prompt, node):
        with suppress(InputError):  # A loader of another pack may keep its files elsewhere.
            return comfy_folders.file_path(*file)
    return None


def share_of(files: Sequence[Path]) -> float:
    """Return the part that one model's files are of those of all the models that the prompt runs on ranks."""
    if not (now := comfy_server.running()):
        return 1
    needed = prompt_graph.sure_to_run(now.prompt, now.outputs, comfy_server.is_lazy)
    ours = prompt_graph.ids_of(now.prompt, prompt_graph.PARALLELIZE, prompt_graph.MODEL_LOADER)
    paths = filter(None, (_file_behind(now.prompt, node) for node in ours if node in needed))
    own = {x.resolve() for x in files}
    size, others = total_bytes(own), total_bytes({x.resolve() for x in paths} - own)
    return size / (size + others) if size else 1
