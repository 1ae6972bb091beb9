"""Give advice when a GPU's memory runs out, in this process or in a worker."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wan_sp.sp_backend.errors import WanSPError, WorkerError


class OutOfMemoryError(WanSPError, torch.OutOfMemoryError):
    pass


@contextmanager
def out_of_memory(remedies: str) -> Iterator[None]:
    """Turn running out of GPU memory, here or in a worker, into torch's own error type with `remedies`."""
    try:
        yield
    except (torch.OutOfMemoryError, WorkerError) as error:
        if isinstance(error, WorkerError) and not error.is_caused_by(torch.OutOfMemoryError):
            raise
        who = f"Rank {error.rank}" if isinstance(error, WorkerError) else "This process"
        raise OutOfMemoryError(f"{who} ran out of GPU memory; try {remedies}.") from error
