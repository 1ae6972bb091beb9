"""Our errors. Each message is one sentence that names the cause and the remedy."""

import difflib
import enum
from collections.abc import Collection


class WanSPError(Exception):
    """The base of every error that wan-sp raises."""


class InputError(WanSPError, ValueError):
    """An option, file or tensor is wrong."""


class UnsupportedError(WanSPError):
    """The request is sound, but cannot be honoured on several ranks."""


class Symptom(enum.Enum):
    """What a worker's failure points to, where no exception type says so."""

    HOST_OUT_OF_MEMORY = enum.auto()
    SHARED_MEMORY = enum.auto()
    """/dev/shm is too small, or cannot be used."""
    PEER_TO_PEER = enum.auto()
    """Transfers between GPUs are refused, hang, or deliver the wrong bytes."""


class WorkerError(WanSPError, RuntimeError):
    """A worker raised, died or is stuck. `traceback` is its own, or else says where the ranks were."""

    def __init__(
        self,
        summary: str,
        rank: int | None = None,
        traceback: str = "",
        *,
        error_types: Collection[str] = (),
        symptoms: Collection[Symptom] = (),
    ) -> None:
        """`error_types` are the qualified names of the class that the worker raised, and of its bases."""
        super().__init__(f"{summary}\n\n{traceback}".rstrip())
        self.summary = summary
        self.rank = rank
        self.traceback = traceback
        self.error_types = frozenset(error_types)
        self.symptoms = frozenset(symptoms)

    def is_caused_by(self, error_type: type[BaseException]) -> bool:
        """Whether the worker raised `error_type` or a subclass of it."""
        return qualified_name(error_type) in self.error_types


def qualified_name(cls: type) -> str:
    """The name of a class with its module, which identifies it in another process."""
    return f"{cls.__module__}.{cls.__qualname__}"


def suggest(word: str, known: Collection[str], otherwise: str) -> str:
    """Return "did you mean ...?" with the known word that resembles `word`, or else `otherwise`."""
    close = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {close[0]!r}?" if close else otherwise


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise InputError(f"{name}={value!r} is not known; use one of {', '.join(map(repr, choices))}.")


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise InputError(f"{name}={value!r} is not valid; give a whole number, {least} or more.")
