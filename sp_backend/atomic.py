"""Write files and model folders so that a full disk or a killed process leaves what was there before."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.tempdir import ScratchDir

_SHARD_OR_INDEX = re.compile(r"-\d{5}-of-\d{5}|\.index(?=\.)|\.json$")


@contextlib.contextmanager
def atomic_write(file: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `file` if the block succeeds and is removed otherwise.

    A symbolic link is followed. Raises `OSError` if the file's folder cannot be written to.
    """
    file = file.resolve()
    with ScratchDir(file.parent) as scratch:
        yield scratch / "draft"
        (scratch / "draft").replace(file)


def check_atomic_write(file: Path) -> None:
    """Raise `OSError` if `atomic_write` could not make its temporary file. `file` is left as it is."""
    with ScratchDir(file.resolve().parent) as scratch:
        (scratch / "draft").touch()


@contextlib.contextmanager
def atomic_save(folder: str | os.PathLike[str], options: Mapping[str, object]) -> Iterator[Path]:
    """Yield a temporary folder, whose files are moved into `folder` if the block succeeds."""
    # Imported here so that `wan-sp doctor` still starts, and says so, when safetensors is missing.
    from safetensors import SafetensorError

    folder = Path(folder).absolute()
    if folder.is_file():
        raise InputError(f"{str(folder)!r} is a file; name a folder to save to.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if options.get("push_to_hub"):  # It uploads the folder, and the files must stay if that fails.
            yield folder
            return
        with ScratchDir(folder) as scratch:
            draft = scratch / "draft"
            draft.mkdir()
            yield draft
            _move_into_place(draft, folder)
    except (OSError, SafetensorError) as error:
        raise WanSPError(
            f"Saving to {str(folder)!r} failed ({error}); check that the disk has room, or choose another."
        ) from error


def _move_into_place(draft: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    new = {each.name for each in draft.iterdir()}
    weights = {_weights_of(name) for name in new} - {None}
    for name in new:
        if (draft / name).is_dir():
            _move_into_place(draft / name, folder / name)
        else:
            (draft / name).replace(folder / name)
    for old in list(folder.iterdir()):  # The same weights, cut into other shards, would be loaded first.
        if old.name not in new and _weights_of(old.name) in weights:
            old.unlink(missing_ok=True)


def _weights_of(name: str) -> frozenset[str] | None:
    """Return what the shards and the index of one set of weights have in common: stem, variant and format."""
    parts = frozenset(_SHARD_OR_INDEX.sub("", name).split("."))
    return parts if parts & {"safetensors", "bin"} else None
