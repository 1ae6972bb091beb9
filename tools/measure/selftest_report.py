"""The outcome of a selftest, as Markdown to paste."""

import importlib.metadata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from wan_sp.ops import kitchen
from wan_sp.sp_backend.pool.nccl_fallbacks import NcclFallback
from wan_sp.tools.measure.files import BLOCKS, Subject
from wan_sp.tools.measure.selftest import Finding
from wan_sp.tools.measure.table import RankDescription, describe_machine, line
from wan_sp.tools.measure.time_limit import CheckOutcome

_COLUMNS = ("Check", "Result", "Error", "Allowed", "Seconds", "Stock's", "Speed-up")
_TRACEBACK_LINES = 12


@dataclass
class SelftestReport:
    subject: Subject
    ranks: Sequence[RankDescription] = ()
    kernels: Sequence[Mapping[str, str | None]] = ()
    """For each rank and kernel, why it cannot be used, or None."""
    fallbacks: Sequence[NcclFallback] = ()
    no_comfyui: str | None = None
    """Why the nodes were not checked."""
    outcomes: dict[str, CheckOutcome[Finding]] = field(default_factory=dict)

    @property
    def failed(self) -> list[str]:
        return [name for name, each in self.outcomes.items() if verdict(each).startswith("FAIL")]

    def __str__(self) -> str:
        return "\n".join([*self._heading(), "", *self._table(), *self._notes()])

    def _heading(self) -> Iterator[str]:
        size, devices = self.subject.size, self.subject.devices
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
            f"- A step: {BLOCKS} blocks of {size.name} with random weights, with guidance, at "
            f"{size.width}x{size.height} and {size.frames} frames"
        )
        yield "- Stock is diffusers or ComfyUI on one device. Errors are relative to its result in fp32."
        if self.no_comfyui:
            yield f"- The ComfyUI nodes were not checked: {self.no_comfyui}."
        if devices[0].type == "cpu":
            yield "- This is a rehearsal on CPUs. Its times mean nothing."
        elif len(set(devices)) < len(devices):
            yield "- Ranks share a GPU, so only the times of one rank mean anything."

    def _table(self) -> Iterator[str]:
        yield line(_COLUMNS)
        yield "|" + "---|" * len(_COLUMNS)
        for name, outcome in self.outcomes.items():
            figures = [""] * 5
            if x := outcome.value:
                figures = [f"{x.error:.1e}", f"{x.allowed:.1e}", f"{x.seconds:.3f}", f"{x.stock_seconds:.3f}"]
                figures.append(f"{x.stock_seconds / x.seconds:.2f}x")
            yield line((name, verdict(outcome), *figures))

    def _notes(self) -> Iterator[str]:
        for name, outcome in self.outcomes.items():
            yield from (f"\n{name}: {warning}" for warning in outcome.warnings)
            if outcome.details:
                yield "\n".join([f"\n{name}:\n```", *outcome.details.splitlines()[-_TRACEBACK_LINES:], "```"])


def verdict(outcome: CheckOutcome[Finding]) -> str:
    if outcome.skipped:
        return f"not run: {outcome.skipped}"
    if outcome.value is None:
        return f"FAIL: {outcome.failure}"
    return "ok" if outcome.value.error <= outcome.value.allowed else "FAIL: not stock's result"  # Nor is NaN.
