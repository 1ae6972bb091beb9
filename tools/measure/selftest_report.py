"""The outcome of a selftest, as Markdown to paste."""

import importlib.metadata
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from wan_sp.ops import kitchen
from wan_sp.sp_backend.pool.nccl_fallbacks import NcclFallback
from wan_sp.tools.measure.case import Case
from wan_sp.tools.measure.machine import RankDescription, describe_machine
from wan_sp.tools.measure.runner import Outcome
from wan_sp.tools.measure.table import markdown
from wan_sp.tools.measure.time_limit import Attempt

_COLUMNS = ("Check", "Result", "Error", "Allowed", "Seconds", "Stock's", "Speed-up")
_TRACEBACK_LINES = 12


@dataclass
class Row:
    """What is reported of a check. It keeps none of the check's weights alive."""

    verdict: str
    figures: Sequence[str] = ()
    warnings: Sequence[str] = ()
    details: str = ""

    @classmethod
    def of(cls, attempt: Attempt[Any]) -> "Row":
        if attempt.skipped:
            return cls(f"not run: {attempt.skipped}")
        if attempt.failure:
            return cls(f"FAIL: {attempt.failure}", (), attempt.warnings, attempt.details)
        outcome = attempt.value
        assert isinstance(outcome, Outcome)
        assert outcome.stock is not None
        own, stock = statistics.median(outcome.seconds), statistics.median(outcome.stock.seconds)
        errors = f"{outcome.error:.1e}", f"{outcome.allowed_error:.1e}"
        verdict = "FAIL: not stock's result" if outcome.is_wrong else "ok"
        return cls(verdict, (*errors, f"{own:.3f}", f"{stock:.3f}", f"{stock / own:.2f}x"), attempt.warnings)


@dataclass
class SelftestReport:
    case: Case
    devices: Sequence[torch.device]
    ranks: Sequence[RankDescription] = ()
    kernels: Sequence[Mapping[str, str | None]] = ()
    """For each rank and kernel, why it cannot be used, or None."""
    fallbacks: Sequence[NcclFallback] = ()
    no_comfyui: str | None = None
    """Why the nodes were not checked."""
    rows: dict[str, Row] = field(default_factory=dict)

    @property
    def failed(self) -> list[str]:
        return [name for name, row in self.rows.items() if row.verdict.startswith("FAIL")]

    def __str__(self) -> str:
        rows = ((name, row.verdict, *row.figures) for name, row in self.rows.items())
        return "\n".join([*self._heading(), "", markdown(_COLUMNS, rows), *self._notes()])

    def _heading(self) -> Iterator[str]:
        case, devices = self.case, self.devices
        yield "## wan-sp selftest\n"
        yield from describe_machine(self.ranks)
        for fallback in self.fallbacks:
            yield f"- The ranks reached each other only with {fallback.notice}"
        if kitchen.is_installed():
            yield f"- comfy-kitchen {importlib.metadata.version('comfy-kitchen')}"
        by_obstacle = defaultdict[str | None, dict[str, None]](dict)
        for name, obstacle in (each for of_rank in self.kernels for each in of_rank.items()):
            by_obstacle[obstacle][name] = None
        for obstacle, names in by_obstacle.items():
            yield (
                f"- Not used: {', '.join(names)}, since {obstacle}"
                if obstacle
                else f"- Working: {', '.join(names)}"
            )
        yield (
            f"- A step: {case.transformer['num_layers']} blocks of {case.name} with random weights, "
            f"with guidance, at {case.width}x{case.height} and {case.frames} frames"
        )
        yield "- Stock is diffusers or ComfyUI on one device. Errors are relative to its result in fp32."
        if self.no_comfyui:
            yield f"- The ComfyUI nodes were not checked: {self.no_comfyui}."
        if devices[0].type == "cpu":
            yield "- This is a rehearsal on CPUs. Its times mean nothing."
        elif len(set(devices)) < len(devices):
            yield "- Ranks share a GPU, so only the times of one rank mean anything."

    def _notes(self) -> Iterator[str]:
        for name, row in self.rows.items():
            yield from (f"\n{name}: {warning}" for warning in row.warnings)
            if row.details:
                yield "\n".join([f"\n{name}:\n```", *row.details.splitlines()[-_TRACEBACK_LINES:], "```"])
