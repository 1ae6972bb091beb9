"""The jobs that give fresh workers a remote object as it is now."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

Job = Callable[..., Any]
Call = tuple[Job, Sequence[Any]]
"""A job, and the arguments that follow the worker and the object."""


class Change(NamedTuple):
    call: Call
    results: Future[Any]
    setting: str | None
    """What it sets. Earlier changes to the same setting then need no replaying."""
    is_default: bool
    """Whether it sets that back to how the object was built, so that it needs no replaying either."""


class ReplayLog:
    """How an object was built, and those of its changes that still matter. The pool's lock guards it."""

    def __init__(self, build: Call) -> None:
        self.build = build
        self._changes: list[Change] = []

    def __len__(self) -> int:
        return 1 + len(self._changes)

    @property
    def calls(self) -> list[Call]:
        self.compact()
        return [change.call for change in self._changes]

    @property
    def settings(self) -> set[str]:
        """The settings that differ from their defaults, once the changes in flight are made."""
        self.compact()
        latest = {change.setting: change for change in self._changes}
        return {name for name, change in latest.items() if name and not change.is_default}

    def append(self, change: Change) -> None:
        self._changes.append(change)

    def compact(self) -> None:
        """Drop the changes that failed, or that a later one has replaced."""
        kept: list[Change] = []
        for change in self._changes:
            if not change.results.done():
                kept.append(change)
            elif not change.results.exception():
                kept = [x for x in kept if change.setting is None or x.setting != change.setting]
                kept += [] if change.is_default else [change]
        self._changes = kept
