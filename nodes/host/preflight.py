"""Find the mistakes in a prompt that show without running it, so that they are refused together and early.

ComfyUI may run the second expert's nodes only once the first expert has sampled.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import fields
from functools import partial

from wan_sp.models.loading.file_kinds import checked_prefix
from wan_sp.nodes.comfy import folders as comfy_folders
from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.comfy.attention import check_attention
from wan_sp.nodes.comfy.objects import Prompt
from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.nodes.common.weights.state_dicts import wan_prefix
from wan_sp.nodes.families import WAN, family_in
from wan_sp.nodes.host import compiling, model_files, prompt_graph
from wan_sp.nodes.host.prompt_graph import MODEL_LOADER, PARALLELIZE, SETTINGS, VAE_LOADER, ModelFile
from wan_sp.nodes.host.settings import Settings
from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError
from wan_sp.sp_backend.quiet import quiet
from wan_sp.weights.files import MappedStateDict, open_weights

_SETTINGS_INPUTS = {field.name for field in fields(Settings)}
_DECODERS = ("VAEDecode", "VAEDecodeTiled")
_WAN_VAES = {16: "wan_2.1_vae.safetensors", 48: "wan2.2_vae.safetensors"}
"""The usual file, by the channels of its latents."""


def refuse_all(found: Iterable[str] = ()) -> None:
    """Raise one error for the problems that were `found`, and for those that the running prompt shows."""
    messages = list(({each: each for each in found} | _problems(comfy_server.prompt_id())).values())
    if len(messages) > 1:
        raise UnsupportedError("\n- ".join([f"{len(messages)} things stop this workflow:", *messages]))
    if messages:
        raise UnsupportedError(messages[0])


def has_problems() -> bool:
    """Whether the running prompt is going to be refused."""
    return bool(_problems(comfy_server.prompt_id()))


def refuse_with_others(problem: str) -> None:
    """Raise one error for this problem and the running prompt's others, if it has any."""
    if _problems(comfy_server.prompt_id()).keys() - {problem}:
        refuse_all([problem])


@functools.lru_cache(maxsize=1)
def _problems(prompt_id: str | None) -> dict[str, str]:
    """Return the message of each problem of the running prompt, and the same with its node's name."""
    problems: dict[str, str] = {}
    if now := comfy_server.running():
        needed = prompt_graph.sure_to_run(now.prompt, now.outputs, comfy_server.is_lazy)
        for node, check in (each for key in now.prompt if key in needed for each in _checks(now.prompt, key)):
            try:
                check()
            except WanSPError as error:
                title = now.prompt[node].get("_meta", {}).get("title") or now.prompt[node]["class_type"]
                problems.setdefault(str(error), f"{title} (#{node}): {error}")
    return problems


def _checks(prompt: Prompt, node: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield the checks that a node calls for, each with the node that would be at fault."""
    kind = prompt[node]["class_type"]
    if kind == SETTINGS and (settings := _settings(prompt, node)):
        yield node, partial(settings.pool_devices, comfy_memory.model_device())
    elif kind == VAE_LOADER and "vae_name" in (inputs := prompt_graph.plain_inputs(prompt, node)):
        yield node, partial(_check_vae, inputs["vae_name"])
    elif kind in _DECODERS and (vae := prompt_graph.source_of(prompt[node]["inputs"].get("vae"))) in prompt:
        if vae and prompt[vae]["class_type"] in (VAE_LOADER, "VAELoader"):
            models = prompt_graph.models_decoded_by(prompt, node)
            yield vae, partial(_check_latents, prompt_graph.file_of(prompt, vae), models)
    elif settings := settings_in_workers(prompt, node):
        if kind in (PARALLELIZE, MODEL_LOADER):
            yield node, partial(check_attention, settings.attention_backend)
        for each in prompt_graph.model_chain(prompt, node) if kind == PARALLELIZE else [node]:
            yield each, partial(_check_model_node, prompt, each)


def _settings(prompt: Prompt, node: str | None) -> Settings | None:
    """Return what a settings node will give, or None if that cannot be known yet."""
    if node is None:
        return Settings()
    inputs = prompt_graph.plain_inputs(prompt, node)
    is_known = prompt[node]["class_type"] == SETTINGS and inputs == prompt[node]["inputs"]
    return Settings(**{name: inputs[name] for name in inputs.keys() & _SETTINGS_INPUTS}) if is_known else None


def settings_in_workers(prompt: Prompt, node: str) -> Settings | None:
    """Return the settings of the model that a node takes or makes, if it is known to run in workers."""
    for each in prompt_graph.model_chain(prompt, node):
        if (kind := prompt[each]["class_type"]) in (PARALLELIZE, MODEL_LOADER):
            settings = _settings(prompt, prompt_graph.source_of(prompt[each]["inputs"].get("settings")))
            own = comfy_memory.model_device()
            try:
                stays_here = settings and settings.pool_devices(own) == (own,) and kind == PARALLELIZE
            except WanSPError:  # It is reported for the settings node.
                return None
            return None if stays_here else settings
    return None


def _check_vae(name: str) -> None:
    checked_prefix(open_weights(comfy_folders.file_path("vae", name)), "VAE")


def _check_latents(vae: ModelFile | None, models: Collection[ModelFile | None]) -> None:
    """Refuse one of Wan's two VAEs where every model that may have made the latents needs the other."""
    channels = {model_files.wan_latent_channels(model) if model else None for model in models}
    has = model_files.wan_latent_channels(vae) if vae else None
    if vae and has in _WAN_VAES and channels == _WAN_VAES.keys() - {has}:
        (needed,) = (each for each in _WAN_VAES if each != has)
        names = " or ".join(sorted(repr(model.name) for model in models if model))
        raise InputError(
            f"The VAE {vae.name!r} decodes latents of {has} channels, and those of {names} have {needed}; "
            f"use {_WAN_VAES[needed]}. Of Wan 2.2's models, only the 5B takes the 2.2 VAE."
        )


def _check_model_node(prompt: Prompt, node: str) -> None:
    kind = prompt[node]["class_type"]
    if file := prompt_graph.file_of(prompt, node):
        _check_model_file(kind, file)
    inputs = prompt_graph.plain_inputs(prompt, node)
    if kind.startswith("TorchCompileModel") and (refusals := list(compiling.refusals(inputs))):
        raise UnsupportedError(refusals[0])


def _check_model_file(loader: str, file: ModelFile) -> None:
    """Refuse a file that is damaged, or in which the loader would find no model."""
    reads_models_alone = loader in (MODEL_LOADER, "UNETLoader")
    if not reads_models_alone and file.name not in comfy_folders.file_names(file.folder):
        return  # A loader of another pack may keep its files elsewhere.
    stored = open_weights(comfy_folders.file_path(*file))
    if loader == MODEL_LOADER or (reads_models_alone and not _is_another_model(stored)):
        wan_prefix(stored)


def _is_another_model(stored: MappedStateDict) -> bool:
    """Whether the stock loader finds a model other than Wan in a file. No weight is read."""
    # Imported late: the VAE's loader does without the names that it needs.
    from wan_sp.nodes.comfy.weights import loading as comfy_loading

    if family := family_in(stored.tensors):
        return family is not WAN
    with (
        quiet(),
        comfy_loading.loading_on_host(open_weights, None),
        comfy_loading.assigning_weights(LazyWeight),
    ):
        return comfy_loading.load_state_dict(dict(stored.tensors), {}, dict(stored.metadata)) is not None
