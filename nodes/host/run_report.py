"""Tell the user, on the node and in the console, how a sampler's run is going."""

import time
from collections.abc import Sequence

import torch

from wan_sp.nodes.host import plugins, usage
from wan_sp.nodes.host.status import Status
from wan_sp.nodes.protocol import Outcome, PayingRanks, Usage
from wan_sp.weights.division import Division

_PROGRESS_SECONDS = 1.0
"""The least time between two readings of the ranks' figures during a run."""


class RunReport:
    """Collects what the forwards of one run show."""

    def __init__(self, status: Status, devices: Sequence[torch.device]) -> None:
        self._status, self._devices = status, devices
        self._placement = self._division = self._attention = self._in_use = ""
        self._modes: Sequence[str] = ()
        self._gathers: dict[str, int] = {}
        self._notes: Sequence[str] = ()
        self._resting: Sequence[str] = ()
        self._next_progress = 0.0

    @property
    def is_progress_due(self) -> bool:
        return time.monotonic() >= self._next_progress

    def begin(
        self, division: Division, attention: str, is_cfg_parallel: bool, fewer: PayingRanks | None = None
    ) -> None:
        """Say what is in use, once the weights are placed."""
        if fewer:
            self._resting = [usage.why_fewer(len(self._devices), fewer)]
            self._devices = self._devices[: fewer.ranks]
        self._placement, self._division, self._attention = division.placement, str(division), attention
        self._modes = ["CFG parallel"] if is_cfg_parallel else []
        self.name_kernels([()])
        self._status.show(self._in_use, *usage.first_step(self._devices), *self._resting)

    def name_kernels(self, by_rank: Sequence[Sequence[str]]) -> None:
        """Name the kernels that the ranks' trials have put in the place of ComfyUI's."""
        names = dict.fromkeys(name for own in by_rank for name in own or [self._attention])
        choices = self._division, " and ".join(names), *self._modes
        self._in_use = self._status.in_use(*choices, ranks=len(self._devices))

    def add(self, outcome: Outcome, *notes: str) -> None:
        """Keep what a forward has shown, for the end."""
        self._gathers |= {plugins.by_pack(cause): count for cause, count in outcome.gathers.items()}
        self._notes = [*notes, *outcome.notes]

    def show_progress(self, usages: Sequence[Usage]) -> None:
        figures = usage.figures(self._devices, usages[: len(self._devices)])
        self._status.show(self._in_use, *figures, *self._resting, "Sampling...")
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS

    def end(self, usages: Sequence[Usage]) -> None:
        """Say how the GPUs have spent the run, and what slowed it."""
        usages = usages[: len(self._devices)]
        hints = usage.hints(self._devices, usages, self._placement, self._gathers)
        notes = (f"{note}." for note in self._notes)
        self._status.say(self._in_use, *usage.figures(self._devices, usages), *self._resting, *hints, *notes)
