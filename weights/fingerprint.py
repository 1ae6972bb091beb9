"""Tell whether a model's files are still the ones that it was first loaded from."""

from collections.abc import Iterable
from pathlib import Path

from wan_sp.sp_backend.errors import InputError
from wan_sp.weights.torch_files import split_key

Fingerprint = dict[Path, tuple[int, ...]]

_SUFFIXES = (".safetensors", ".bin", ".json")


def fingerprint_of(paths: Iterable[Path]) -> Fingerprint:
    """Return what tells these files, and a model's files in these folders, from any that replace them."""
    files = []
    for path in (split_key(each)[0] for each in paths):
        files += [x for x in path.iterdir() if x.suffix in _SUFFIXES] if path.is_dir() else [path]
    states = {file: file.stat() for file in files if file.exists()}
    return {file: (x.st_ino, x.st_size, x.st_mtime_ns) for file, x in states.items()}


def total_bytes(paths: Iterable[Path]) -> int:
    """Return the size of those of these files that exist."""
    return sum(size for _, size, _ in fingerprint_of(paths).values())


def check_unchanged(paths: Iterable[Path], fingerprint: Fingerprint) -> None:
    if changed := fingerprint_of(paths).items() ^ fingerprint.items():
        file, _ = min(changed)
        raise InputError(
            f"{str(file)!r} has been changed or removed since the model was loaded, so fresh workers "
            "would make another video; put it back, or load the model again."
        )
