"""Find a Wan pipeline's folder, and check that it is one before anything large is read."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline

from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.registry import TRANSFORMERS
from wan_sp.sp_backend.errors import InputError
from wan_sp.weights.files import EXAMPLE_FOLDER, read_json

PARALLEL_MODELS = (*EXPERTS, "vae")
"""The components that run over ranks."""

HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision")


def experts_of(pipe: object) -> dict[str, Any]:
    """The transformers that a pipeline holds, by component name."""
    return {name: model for name in EXPERTS if (model := vars(pipe).get(name)) is not None}


def read_index(model: str | os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Read and check the `model_index.json` of a folder or hub id.

    Components in `options` are not checked.
    """
    name, folder = os.fspath(model), Path(model)
    if folder.is_dir():
        index = read_json(folder / DiffusionPipeline.config_name)
    elif folder.is_file():
        raise InputError(
            f"{name!r} is one file, not a whole pipeline; pass it as the transformer (--transformer), "
            f"and take the rest from {EXAMPLE_FOLDER}."
        )
    elif isinstance(model, os.PathLike) or name.count("/") != 1 or name[0] in "./~":
        raise InputError(f"{name!r} is neither a folder nor a hub id; give {EXAMPLE_FOLDER}.")
    else:
        try:
            index = DiffusionPipeline.load_config(
                name, **{k: options[k] for k in HUB_OPTIONS if k in options}
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"{name!r} is not a folder, and no pipeline of that name could be fetched from the hub; "
                f"check the name, your connection and your access, or give {EXAMPLE_FOLDER}."
            ) from error

    present = components_in(index)
    found = {each: index[each][1] for each in PARALLEL_MODELS if each in present and each not in options}
    is_wan = all(kind in (("AutoencoderKLWan",) if x == "vae" else TRANSFORMERS) for x, kind in found.items())
    if not is_wan or not (present.intersection(PARALLEL_MODELS) or "Wan" in str(index.get("_class_name"))):
        raise InputError(
            f"{name!r} holds a {index.get('_class_name', 'pipeline')}, not Wan as we run it; "
            f"give {EXAMPLE_FOLDER}."
        )
    if folder.is_dir():
        _check_complete(folder, present - options.keys())
    return index


def components_in(index: Mapping[str, Any]) -> set[str]:
    return {name for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2 and entry[0]}


def _check_complete(folder: Path, components: Collection[str]) -> None:
    for component in sorted(components):
        has_weights = any((folder / component).glob("*.safetensors")) or any(
            (folder / component).glob("*.bin")
        )
        if not (folder / component).is_dir() or (component in PARALLEL_MODELS and not has_weights):
            raise InputError(f"The folder {str(folder)!r} lacks its {component}; finish the download.")
