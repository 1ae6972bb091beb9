"""End a run on all ranks together, so that none is left waiting in a collective for one that has failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.mesh import Mesh


class RunStopped(WanSPError):
    """Raised on every rank with the same message, so one of them is enough to print it."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status
        """The command's exit status."""


@contextmanager
def failing_together(mesh: Mesh) -> Iterator[None]:
    """Raise on every rank if the block raises a `WanSPError` on any. It is a barrier too.

    A rank may fail only after the block's last collective. An `InputError` stays one, and others become
    `RunStopped`.
    """
    cause = None
    try:
        yield
    except WanSPError as error:
        cause = error
    own = (str(cause), isinstance(cause, InputError)) if cause else None
    if failures := [x for x in mesh.all_gather_object(own) if x]:
        message, is_input = failures[0]
        raise (InputError if is_input else RunStopped)(message) from cause
