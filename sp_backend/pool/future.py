"""The future of a call, and a way to wait for it that a Cancel button can interrupt."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_POLL_SECONDS = 0.05
_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


@contextmanager
def polling(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` while this thread waits for results. If it raises, the call is cancelled as by Ctrl-C."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


class CallFuture(Future[list[Any]]):
    """The values that a job returns on the ranks that run it. An interrupted wait cancels the call."""

    def __init__(self, cancel_call: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._cancel_call = cancel_call

    def result(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            check = _check.get() or (lambda: None)
            try:
                check()
                while wait([self], _POLL_SECONDS).not_done:  # On Windows, Ctrl-C does not end a wait.
                    check()
            except BaseException:
                self._cancel_call()
                raise
        return super().result(timeout)
