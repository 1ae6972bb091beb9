"""Hash files whole with SHA-256, and describe a model's or a LoRA's weights by their content.

A description is `{"name": ..., "digest": ...}`, ready for JSON. Two of them stand for the same weights if
their digests are equal. The name is for people, and holds no path, so weights may be moved and renamed.

A large file's digest is remembered in `$XDG_CACHE_HOME/wan-sp/digests` (by default under `~/.cache`) until
its size or times change. If that folder is lost or cannot be written to, the file is read again.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from diffusers import DiffusionPipeline

from wan_sp.models.loading.folders import components_in, read_index
from wan_sp.models.loading.lora_sources import find_lora
from wan_sp.sp_backend.errors import InputError
from wan_sp.weights.torch_files import split_key

Description = dict[str, str]

_CHUNK_BYTES = 2**22
_MIN_REMEMBERED_BYTES = 2**20
_CLOCK_TICK_SECONDS = 2
"""Of the coarsest file system, FAT. A file that is this new may change again and keep its time."""
_LOADED = (
    "*.safetensors",
    "*.bin",
    "*.model",
    "*config*.json",
    "*index*.json",
    "*token*.json",
    "causal.json",
)
"""What the loaders read in the folder of one model or tokenizer."""


def content_digest(file: Path) -> str:
    """Read a file whole, and return its SHA-256."""
    digest = hashlib.sha256()
    try:
        with file.open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
    except OSError as error:
        raise InputError(f"{str(file)!r} cannot be read ({error.strerror}); check the file.") from error
    return digest.hexdigest()


def remembered_digest(file: Path) -> str:
    """Return a file's SHA-256. A large file is read only if it is new to this user, or has been touched."""
    try:
        status = file.stat()  # Before it is read, so that a change meanwhile shows next time.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "wan-sp", "digests")
        entry = cache / hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:32]
    except (OSError, RuntimeError):  # Reading will name the fault, or else the user has no home folder.
        return content_digest(file)
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (stored := json.loads(entry.read_bytes()))["stamp"] == stamp:
            return stored["sha256"]
    is_settled = abs(time.time() - status.st_mtime) > _CLOCK_TICK_SECONDS
    digest = content_digest(file)
    if is_settled and status.st_size >= _MIN_REMEMBERED_BYTES:
        with contextlib.suppress(OSError):  # An entry that is cut short is no JSON, and counts as missing.
            cache.mkdir(parents=True, exist_ok=True)
            entry.write_text(json.dumps({"stamp": stamp, "sha256": digest}))
    return digest


def describe_weights(path: Path) -> Description:
    """Describe one model's file, `file:key`, or folder with its configs. A file's digest is its SHA-256."""
    place, key = split_key(path.expanduser())
    if place.is_dir():
        return {"name": place.resolve().name, "digest": _folder_digest(place, _loaded_files(place))}
    digest = remembered_digest(place)
    return {"name": path.name, "digest": digest if key is None else _combined([digest, key])}


def describe_lora(source: str | os.PathLike[str]) -> Description:
    """Describe the file that a LoRA's path or hub id leads to, with the config that holds peft's alpha."""
    file = find_lora(source, {})
    digest, config = describe_weights(file)["digest"], file.with_name("adapter_config.json")
    if file.stem == "adapter_model" and config.exists():
        digest = _combined([digest, content_digest(config)])
    return {"name": Path(source).name, "digest": digest}


def describe_model(model: str, files: Mapping[str, Path]) -> dict[str, Description]:
    """Describe a pipeline's folder under "model", and each of `files` under its component's name.

    `files` are the single files or folders that replace components. The config of what they replace still
    counts, since it gives what their shapes cannot tell.
    """
    folder = Path(model)
    loaded = [folder / DiffusionPipeline.config_name]
    for name in components_in(read_index(model, files)):
        loaded += (folder / name).glob("config.json") if name in files else _loaded_files(folder / name)
    return {
        "model": {"name": folder.resolve().name, "digest": _folder_digest(folder, loaded)},
        **{name: describe_weights(path) for name, path in files.items()},
    }


def _loaded_files(folder: Path) -> set[Path]:
    found = {file for pattern in _LOADED for file in folder.glob(pattern)}
    return {file for file in found if file.is_file() and not file.name.startswith(".")}


def _folder_digest(folder: Path, files: Iterable[Path]) -> str:
    return _combined(sorted((x.relative_to(folder).as_posix(), remembered_digest(x)) for x in files))


def _combined(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
