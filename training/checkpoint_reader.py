"""Read torch's distributed checkpoint without running code from it.

Its index, `.metadata`, is a pickle, which torch's own reader loads whatever it holds. torch reads each
tensor with `weights_only`. It would unpickle any other entry in full, so an index may list only tensors.
"""

import pickle
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata

from wan_sp.sp_backend.torch_internals import CHECKPOINT_INDEX_NAMES

_RECORDS = "Metadata MetadataIndex StorageMeta ChunkStorageMetadata TensorStorageMetadata TensorProperties"
_ALLOWED = {
    *CHECKPOINT_INDEX_NAMES,
    *(("torch.distributed.checkpoint.metadata", name) for name in _RECORDS.split()),
    *(("torch", name) for name, x in vars(torch).items() if isinstance(x, torch.dtype)),
    ("torch", "Size"),
}


class SafeReader(FileSystemReader):
    def __init__(self, folder: Path) -> None:
        """Read the index. Raises `OSError`, or `UnpicklingError` if it is damaged or holds anything else."""
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            try:
                self._index = _IndexUnpickler(file).load()
            except Exception as error:  # A damaged pickle may raise anything.
                raise pickle.UnpicklingError(f"its index was refused: {error}") from error
        if not isinstance(self._index, Metadata):
            raise pickle.UnpicklingError(f"its index was refused: it is a {type(self._index).__name__}")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"):
            return PurePath  # Where it was saved, perhaps by another Python on another system.
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)
