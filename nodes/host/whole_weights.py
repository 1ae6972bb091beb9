"""Compare every value of a model's weights with its file, after another pack's node has had the model.

Each run compares only a sample, which an edit to a few values may pass. This takes a second or two for a
large model, so it is done in a thread while the workers make the run's first forward.
"""

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.weights import loading as comfy_loading
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.weights.loading import Loader, files_of, loaded_parts
from wan_sp.nodes.common.weights.merged_weight import source_refs
from wan_sp.nodes.host import plugins, prompt_graph
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.quiet import quiet
from wan_sp.weights.edits import bytes_of
from wan_sp.weights.files import MappedStateDict
from wan_sp.weights.parts import ParamRef


class WholeWeights:
    def __init__(self, layers: Mapping[Hashable, nn.Module], loader: Loader) -> None:
        self._layers, self._loader = layers, loader
        self._nodes: set[str] = set()
        """The signatures of the other packs' nodes, as of the last comparison."""
        self._patchers = weakref.WeakSet[Patcher]()
        self._edited: Future[str | None] | None = None

    def begin(self, patcher: Patcher) -> None:
        """Start a comparison, unless no such node has run since the last."""
        nodes = _other_packs_nodes()
        if not nodes or (nodes <= self._nodes and patcher in self._patchers):
            return
        self._nodes = nodes
        self._patchers.add(patcher)
        refs = source_refs(watched.layers_in_forward(self._layers).items())
        if writable := [
            x for x in refs if not all(comfy_loading.is_read_only(y.source) for y in x.parts.tensors)
        ]:
            thread = ThreadPoolExecutor(1, "wan-sp comparing weights")
            self._edited = thread.submit(_first_edited, writable, *self._in_file)
            thread.shutdown(wait=False)

    def check(self) -> None:
        """Wait for the comparison, and refuse the forward if it has found an edit."""
        if self._edited and (key := self._edited.result()):
            raise UnsupportedError(f"A node has edited the weight {key!r} in place.")

    @functools.cached_property
    def _in_file(self) -> tuple[dict[str, ParamRef], list[MappedStateDict]]:
        with quiet(), torch.random.fork_rng(devices=[]):  # The sampler has set its seed.
            fresh = self._loader.load()
        return {x.key: x for x in source_refs(fresh.model.diffusion_model.named_modules())}, files_of(fresh)


def _other_packs_nodes() -> set[str]:
    """Return the signature of each node of the running prompt that is a plugin's, and passes a model on."""
    if not (now := comfy_server.running()):
        return set()

    def is_one(key: str, node: Mapping[str, Any]) -> bool:
        kind = comfy_server.node_class(node["class_type"])
        is_packs = plugins.is_plugins_code(kind) and not comfy_server.is_built_in(node["class_type"])
        is_loader = not any(map(prompt_graph.source_of, node["inputs"].values()))
        return is_packs and not is_loader and (key in givers or "MODEL" in kind.RETURN_TYPES)

    # A node may say that its output is of any type.
    givers = {prompt_graph.source_of(node["inputs"].get("model")) for node in now.prompt.values()}
    signature = prompt_graph.signatures(now.prompt)
    return {signature(key) for key, node in now.prompt.items() if is_one(key, node)}


@torch.inference_mode()
def _first_edited(
    refs: Sequence[ParamRef], in_file: Mapping[str, ParamRef], files: Sequence[MappedStateDict]
) -> str | None:
    def differs(ref: ParamRef) -> bool:
        pairs = zip(loaded_parts(ref), loaded_parts(in_file[ref.key]), strict=False)
        return not all(torch.equal(*(bytes_of(x.source.to("cpu", x.dtype)) for x in pair)) for pair in pairs)

    edited = next((ref.key for ref in refs if ref.key in in_file and differs(ref)), None)
    for stored in files:
        stored.drop_pages()
    return edited
