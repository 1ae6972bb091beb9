"""A video to make, and what is stored in its file and beside it."""

import functools
from dataclasses import dataclass
from pathlib import Path

from wan_sp.cli.record import Record, as_json, digest_of
from wan_sp.cli.settings import Settings


@dataclass(frozen=True)
class Video:
    """A video to make, or a picture if its file is a PNG."""

    file: Path
    """Its usual name. It gets a number if that is taken, unless the user gave it."""
    prompt: str
    seed: int
    settings: Settings
    embeds_record: bool
    first_seed: int | None = None
    """The seed that its batch begins with, or None for a single video."""

    @property
    def record(self) -> Record:
        return {"prompt": self.prompt, "seed": self.seed, **self.settings.record}

    @property
    def record_v1(self) -> Record:
        return {"prompt": self.prompt, "seed": self.seed, **self.settings.record_v1}

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.record)

    def comment(self) -> str:
        """Return what the file itself holds: its record if that is embedded, else what resuming needs."""
        if self.first_seed is None:
            return as_json(self.record) if self.embeds_record else ""
        content = self.record if self.embeds_record else {"digest": self.digest}
        return as_json({**content, "first_seed": self.first_seed})

    def sidecar(self) -> Record | None:
        """Return what is stored beside the file, if anything. In a batch, the digest links the two."""
        if self.embeds_record:
            return None
        return self.record if self.first_seed is None else {**self.record, "digest": self.digest}
