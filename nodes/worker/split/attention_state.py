"""Let a node's attention keep state, although it is called several times where stock calls it once.

Each of those calls, on some heads or on a probe, starts from the state that stock's would. If all change it
alike, the change depends on neither the heads nor the values, and is made once at the end.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from wan_sp.nodes.mirror.stand_ins import describe
from wan_sp.nodes.mirror.state import Change, RandomState, Snapshot

Function = Callable[..., Any]
_Changes = list[tuple[Any, Change]]

_calls: ContextVar[list[_Changes] | None] = ContextVar("calls", default=None)
"""What each call has changed, within `as_one_call`."""


@contextmanager
def as_one_call() -> Iterator[None]:
    """Have the guarded calls in the block change their state as one would."""
    calls: list[_Changes] = []
    token = _calls.set(calls)
    try:
        yield
    finally:
        _calls.reset(token)
    for x, change in calls[0] if calls else ():
        change.apply(x)


def guarded(
    attention: Function, snapshot: Callable[[], Snapshot], device: torch.device, refuse: Callable[[str], None]
) -> Function:
    """Wrap a node's attention, to `refuse` the forward if its state would not be stock's."""

    @functools.wraps(attention, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        before, random_state, calls = snapshot(), RandomState.capture(device), _calls.get()
        token = _calls.set(None)  # What it calls in turn may keep no state.
        try:
            result = attention(*args, **kwargs)
        finally:
            _calls.reset(token)
            changes = [(x, change) for _, x, change in before.changes()]
            if changes and calls is not None:
                before.undo()
        if calls is not None:
            calls.append(changes)
        if not _are_alike(changes, calls[0] if calls else []) or random_state != RandomState.capture(device):
            refuse(
                f"The attention function {describe(attention)} keeps state that depends on its inputs, or "
                "draws random numbers, but each GPU calls it for other heads."
            )
        return result

    return call


def _are_alike(one: _Changes, other: _Changes) -> bool:
    return len(one) == len(other) and all(
        a is b and x.can_be_applied and x.is_like(y) for (a, x), (b, y) in zip(one, other, strict=True)
    )
