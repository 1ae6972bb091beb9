"""Format outcomes as a Markdown table. A column is a function from an outcome to its cell."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from wan_sp.sp_backend.errors import Symptom, WorkerError
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.measure.runner import Outcome

Column = Callable[[Outcome], str]


def markdown(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Return a table. Short rows are filled up with empty cells."""

    def line(cells: Sequence[object]) -> str:
        filled = [*cells, *[""] * (len(header) - len(cells))]
        return "| " + " | ".join(str(cell).replace("|", "/") for cell in filled) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def cells(outcome: Outcome, columns: Mapping[str, Column]) -> list[str]:
    """Return a variant's name, and then its figures or why it has none."""
    if outcome.has_run:
        return [outcome.variant.name, *(column(outcome) for column in columns.values())]
    return [outcome.variant.name, f"did not run: {outcome.variant.obstacle or _cause(outcome.failure)}"]


def _cause(error: Exception | None) -> str:
    assert isinstance(error, WorkerError)
    if error.is_caused_by(torch.OutOfMemoryError) or Symptom.HOST_OUT_OF_MEMORY in error.symptoms:
        return f"out of memory on rank {error.rank}"
    line = error.summary.partition("\n")[0].rstrip(".")
    return line[0].lower() + line[1:]


def _speed_up(outcome: Outcome) -> str:
    return f"{statistics.median(ratios):.2f}x" if (ratios := outcome.speed_ups) else ""


def _range(outcome: Outcome) -> str:
    ratios = outcome.speed_ups
    return f"{min(ratios):.2f} to {max(ratios):.2f}" if ratios and outcome is not outcome.stock else ""


def _peak(outcome: Outcome) -> str:
    return f"{peak / GIB:.1f}" if (peak := max(sample.peak_bytes for sample in outcome.samples)) else ""


def _error(outcome: Outcome) -> str:
    if outcome is outcome.stock:
        return ""
    return "not checked" if outcome.error is None else f"{outcome.error:.0e}" + ", WRONG" * outcome.is_wrong


COLUMNS: Mapping[str, Column] = {
    "Seconds": lambda outcome: f"{statistics.median(outcome.seconds):.3f}",
    "Speed-up": _speed_up,
    "Range": _range,
    "Peak GiB": _peak,
    "Error against stock": _error,
}
