"""Read a prompt, which is ComfyUI's name for the graph that it runs: its nodes by their ids."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from wan_sp.nodes.comfy.objects import Prompt

SETTINGS, PARALLELIZE = "WanSPSettings", "WanSPParallelize"
MODEL_LOADER, VAE_LOADER = "WanSPModelLoader", "WanSPVAELoader"
USERS_OF_SETTINGS = (PARALLELIZE, MODEL_LOADER, VAE_LOADER)

_FILE_INPUTS = {
    "unet_name": "diffusion_models",
    "model_name": "diffusion_models",
    "ckpt_name": "checkpoints",
    "vae_name": "vae",
}
"""The inputs in which loaders name their files, and the folder of models that holds each."""
_MODEL_INPUTS = ("model", "guider", "on_true", "on_false")
_SAME_LATENTS = ("TrimVideoLatent", "LatentCut", "LatentFromBatch")
"""Nodes that pass on a part of their `samples`."""


class ModelFile(NamedTuple):
    folder: str
    name: str


def source_of(value: object) -> str | None:
    """Return the id of the node that an input is linked to, or None for a plain value."""
    is_link = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
    return value[0] if is_link else None  # type: ignore[index]


def ids_of(prompt: Prompt, *kinds: str) -> list[str]:
    return [key for key, node in prompt.items() if node.get("class_type") in kinds]


def share_settings(prompt: Prompt) -> None:
    """Link the prompt's settings node to each of our nodes that has none, so that they share one pool.

    Of several settings nodes it takes the first that is in use.
    """
    users = [prompt[key].setdefault("inputs", {}) for key in ids_of(prompt, *USERS_OF_SETTINGS)]
    links = [inputs["settings"] for inputs in users if "settings" in inputs]
    links += [[key, 0] for key in ids_of(prompt, SETTINGS)]
    for inputs in users if links else ():
        inputs.setdefault("settings", links[0])


def signatures(prompt: Prompt) -> Callable[[str], str]:
    """Return a function that gives a node a digest of its kind and of all that feeds it.

    ComfyUI reuses a node's output for any node with the same inputs, so an id does not last.
    """

    @cache
    def signature(key: str) -> str:
        inputs = prompt[key]["inputs"].items()
        values = {name: [signature(x[0]), x[1]] if source_of(x) in prompt else x for name, x in inputs}
        text = json.dumps([prompt[key]["class_type"], values], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    return signature


def sure_to_run(prompt: Prompt, outputs: Iterable[str], is_lazy: Callable[[str, str], bool]) -> set[str]:
    """Return the nodes that these outputs need, whichever way each switch is set."""

    @cache
    def needed(key: str) -> frozenset[str]:
        links = {name: x[0] for name, x in prompt[key]["inputs"].items() if source_of(x) in prompt}
        kind = prompt[key]["class_type"]
        # Our node puts its model off only until it has checked the prompt.
        lazy = {name for name in links if kind != PARALLELIZE and is_lazy(kind, name)}
        always = [needed(source) for name, source in links.items() if name not in lazy]
        if len(lazy) > 1:
            always.append(frozenset.intersection(*(needed(links[name]) for name in lazy)))
        return frozenset({key}).union(*always)

    return set().union(*map(needed, outputs))


def _ancestors(prompt: Prompt) -> Callable[[str], frozenset[str]]:
    """Return a function that gives all the nodes that feed a node."""

    @cache
    def before(key: str) -> frozenset[str]:
        sources = [x[0] for x in prompt[key]["inputs"].values() if source_of(x) in prompt]
        return frozenset(sources).union(*map(before, sources))

    return before


def next_model(prompt: Prompt, running: str, needed: Collection[str]) -> str | None:
    """Return the first of our model nodes that feeds a node after `running`, but not `running` itself."""
    before = _ancestors(prompt)
    later = sorted((key for key in needed if running in before(key)), key=lambda key: (len(before(key)), key))
    ours = [key for key in ids_of(prompt, PARALLELIZE, MODEL_LOADER) if key in needed]
    return next((x for key in later for x in ours if x in before(key) - before(running)), None)


def in_order_of_use(prompt: Prompt, nodes: Iterable[str], needed: Collection[str]) -> list[str]:
    """Sort nodes by how many others they feed, the most first: a later sampler follows an earlier one."""
    before = _ancestors(prompt)
    return sorted(nodes, key=lambda node: -sum(node in before(key) for key in needed))


def model_chain(prompt: Prompt, key: str) -> Iterator[str]:
    """Yield a node, and then each that its `model` has come through, up to the loader."""
    source: str | None = key
    while source is not None and source in prompt:
        yield source
        source = source_of(prompt[source]["inputs"].get("model"))


def plain_inputs(prompt: Prompt, key: str) -> dict[str, Any]:
    """Return the inputs of a node that are known before any node has run."""
    return {name: x for name, x in prompt[key]["inputs"].items() if source_of(x) is None}


def file_of(prompt: Prompt, key: str) -> ModelFile | None:
    """Return the file that a loader reads, if that is known before any node has run."""
    inputs = plain_inputs(prompt, key)
    named = (ModelFile(x, inputs[name]) for name, x in _FILE_INPUTS.items() if name in inputs)
    is_loader = "model" not in prompt[key]["inputs"]
    return next((file for file in named if is_loader and isinstance(file.name, str)), None)


def file_behind(prompt: Prompt, key: str) -> ModelFile | None:
    """Return the file of a loader, or of the loader that a node's `model` comes from."""
    return next(filter(None, (file_of(prompt, each) for each in model_chain(prompt, key))), None)


def models_decoded_by(prompt: Prompt, decoder: str) -> set[ModelFile | None]:
    """Return the file of each model that may have made a node's `samples`. One that is not known is None."""

    def sources(key: str, *names: str) -> list[str]:
        links = map(prompt[key]["inputs"].get, names)
        return [link[0] for link in links if source_of(link) in prompt]

    def files(key: str) -> set[ModelFile | None]:
        is_passing = key == decoder or prompt[key]["class_type"] in _SAME_LATENTS
        earlier = sources(key, "samples") if is_passing else sources(key, *_MODEL_INPUTS)
        return set().union(*map(files, earlier)) if earlier else {file_of(prompt, key)}

    return files(decoder)
