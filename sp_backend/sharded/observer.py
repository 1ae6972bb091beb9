"""Report what happens to sharded tensors to whoever runs the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from wan_sp.sp_backend.sharded.sharding import Sharding


class Observer:
    """Is told of each step that depends on where the tokens are. This one does nothing."""

    def on_gather(self) -> None:
        """All the tokens of a tensor are being sent to every rank."""

    def on_cut(self, whole: Tensor, axis: int, sharding: Sharding) -> None:
        """A rank's share is being taken from a plain tensor."""

    def on_regroup(self) -> None:
        """Tokens are being sliced, joined or reshaped, so that the result has another sharding."""


_NOBODY = Observer()
_observer: ContextVar[Observer] = ContextVar("observer", default=_NOBODY)
current_observer = _observer.get


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)
