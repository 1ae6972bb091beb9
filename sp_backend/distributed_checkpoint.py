"""Save and load torch's distributed checkpoint on a mesh, with no pickles between the ranks.

`dcp.save` and `dcp.load` send their plans, results and errors to other ranks as pickles. Here torch's planner
and writer take the same steps and write the same files, and the ranks exchange only data.
"""

import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.torch_internals import checkpoint_storage_info

T = TypeVar("T")

_KEPT_ERRORS = {cls.__name__: cls for cls in (OSError, pickle.UnpicklingError)}
"""The errors that keep their class on the way to other ranks. Others arrive as a `RuntimeError`."""


def save_tensors(tensors: dict[str, Tensor], folder: Path, mesh: Mesh) -> None:
    """Save tensors that are replicated, or sharded as `DTensor`s. Every rank calls this, with the same names.

    If a rank fails, all raise `dcp.CheckpointException`.
    """
    planner, writer = dcp.DefaultSavePlanner(), dcp.FileSystemWriter(folder)
    planner.set_up_planner(tensors, is_coordinator=mesh.is_leader)
    writer.set_up_storage_writer(mesh.is_leader)
    own = planner.create_local_plan()
    items: dict[str, Any] = {item.index.fqn: item for item in own.items}

    def describe_shards() -> list[Any]:
        writer.prepare_local_plan(own)  # It makes the folder.
        return [(name, x.index.offset, vars(x.tensor_data.chunk)) for name, x in items.items()]

    def item_for(name: str, offset: Any, chunk: dict[str, Any]) -> Any:
        data = replace(items[name].tensor_data, chunk=dcp.ChunkStorageMetadata(**chunk))
        return replace(items[name], index=MetadataIndex(name, offset), tensor_data=data)

    shards = _on_every_rank("plan", describe_shards, mesh)
    plans, index = planner.create_global_plan([replace(own, items=[item_for(*x) for x in y]) for y in shards])
    plan = writer.prepare_global_plan(plans)[mesh.dp.rank * mesh.sp.size + mesh.sp.rank]

    def write() -> list[Any]:
        results = writer.write_data(planner.finish_plan(plan), planner).wait()
        return [(vars(x.index), x.size_in_bytes, vars(x.storage_data)) for x in results]

    written = [
        [WriteResult(MetadataIndex(**key), size, checkpoint_storage_info(place)) for key, size, place in each]
        for each in _on_every_rank("write", write, mesh)
    ]
    _on_every_rank("finish", lambda: writer.finish(index, written) if mesh.is_leader else None, mesh)


def load_tensors(tensors: dict[str, Tensor], reader: dcp.StorageReader, mesh: Mesh) -> None:
    """Fill tensors in place: each rank reads its own shards. Errors are as for `save_tensors`."""
    _on_every_rank("read", lambda: dcp.load(tensors, storage_reader=reader, no_dist=True), mesh)


def _on_every_rank(name: str, step: Callable[[], T], mesh: Mesh) -> list[T]:
    """Return each rank's result of a step, or raise on all if it failed on any."""
    result, failure, cause = None, None, None
    try:
        result = step()
    except (Exception, dcp.CheckpointException) as error:  # noqa: BLE001 - every rank raises it below
        cause = (
            next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        )
        kind = next((kind for kind, cls in _KEPT_ERRORS.items() if isinstance(cause, cls)), "")
        has_number = isinstance(cause, OSError) and cause.errno
        failure = kind, cause.args if has_number else (str(cause) if kind else repr(cause),)
    results, failures = zip(*mesh.all_gather_object((result, failure)), strict=True)
    errors: dict[int, Any] = {
        rank: (_KEPT_ERRORS.get(x[0], RuntimeError)(*x[1]), []) for rank, x in enumerate(failures) if x
    }
    if errors:
        raise dcp.CheckpointException(name, errors) from cause
    return list(results)
