"""Recognize the videos of a batch whose records have format 1, which is the one without a "format" key.

Those are in the file's comment. They know weights by samples of their bytes, and a hub model by its id.
"""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from wan_sp.cli import record
from wan_sp.cli.record import Record
from wan_sp.sp_backend.errors import InputError

_BLOCK, _SAMPLES = 2**16, 32
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def is_v1(stored: Record) -> bool:
    return "format" not in stored


def differences(stored: Record, wanted: Record) -> list[str]:
    """Return the keys in which two records differ, counting the key of a `file:key`."""
    return record.differences(
        *({name: _with_key(x) for name, x in each.items()} for each in (stored, wanted))
    )


def describe_model(model: str, components: Collection[str]) -> Record:
    return describe_weights(Path(model), ["model_index.json", *(f"{name}/*" for name in sorted(components))])


def describe_weights(path: Path, patterns: Collection[str] = ("*.json", "*.safetensors", "*.bin")) -> Record:
    """Describe a weight file, the files of a folder that match `patterns`, or a hub id."""
    from wan_sp.weights.torch_files import split_key

    place, key = split_key(path.expanduser())
    if not place.exists():
        return {"name": path.as_posix()}
    if place.is_file():
        return {"name": place.name + (f":{key}" if key else ""), "digest": _digest([place], _SAMPLES)}
    found = [x for pattern in patterns for x in sorted(place.glob(pattern), key=str)]
    files = [x for x in found if x.is_file() and not x.name.startswith(".")]
    return {"name": place.resolve().name, "digest": _digest(files, _SAMPLES)}


def describe_input(file: Path) -> Record:
    return {"name": file.name, "digest": _digest([file])}


def _with_key(setting: Any) -> Any:
    """Add the key of a torch file, which only the name holds."""
    if isinstance(setting, dict):
        file, _, key = str(setting.get("name")).rpartition(":")
        return {**setting, "key": key} if file.endswith(_TORCH_SUFFIXES) else setting
    return list(map(_with_key, setting)) if isinstance(setting, list) else setting


def _digest(files: Collection[Path], samples: int | None = None) -> str:
    """Hash each file's size and its blocks: all of them, or only `samples` that are spread over it."""
    digest = hashlib.sha256()
    for file in files:
        try:
            size = file.stat().st_size
            digest.update(b"%d:" % size)
            with file.open("rb") as stream:
                for start in range(0, size, max(_BLOCK, size // samples) if samples else _BLOCK):
                    stream.seek(start)
                    digest.update(stream.read(_BLOCK))
        except OSError as error:
            raise InputError(f"{str(file)!r} cannot be read ({error.strerror}); check the file.") from error
    return digest.hexdigest()[:16]
