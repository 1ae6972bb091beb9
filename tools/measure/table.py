"""Format the benchmark's outcome as Markdown, under a description of the machine."""

import importlib.metadata
import os
import platform
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

import wan_sp
from wan_sp.sp_backend.pool import worker
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.measure.case import Case
from wan_sp.tools.measure.runner import REPEATS, Outcome

_CHECK_BYTES = 2**24
_COLUMNS = ("Work", "Variant", "Seconds", "Speed-up", "Range", "Peak GiB", "Error against stock")


class RankDescription(NamedTuple):
    device: str
    is_staged: bool
    link: str
    rates: Mapping[str, float]
    transports: str
    """How the transports compare."""


def describe_ranks(pool: Pool) -> list[RankDescription]:
    """Describe each rank's device and link. The workers look, so that this process uses no GPU memory."""
    return pool.submit(_describe).result()


def _describe(rank: worker.Worker) -> RankDescription:
    link, rates = worker.measure_links(rank, _CHECK_BYTES)
    transports = worker.measure_transports(rank, _CHECK_BYTES)
    if rank.mesh.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(rank.mesh.device)
        device = f"{gpu.name} ({gpu.total_memory / GIB:.0f} GiB)"
        link += " " + ".".join(map(str, torch.cuda.nccl.version())) if link == "nccl" else ""
    else:
        device = f"CPU, {torch.get_num_threads()} thread(s) of {os.cpu_count()}"
    return RankDescription(device, rank.mesh.sp.staged, link, rates, str(transports))


def describe_machine(ranks: Sequence[RankDescription]) -> Iterator[str]:
    devices = Counter(rank.device for rank in ranks)
    yield "- Ranks: " + (", ".join(f"{count} x {device}" for device, count in devices.items()) or "not known")
    if len(ranks) > 1:
        slowest = min(rank.rates["all to all"] for rank in ranks)
        yield f"- Link: {ranks[0].link}, all-to-all at {slowest / 1e9:.2f} GB/s into the slowest rank"
        yield f"- {ranks[0].transports}"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "diffusers")]
    versions += [f"CUDA {torch.version.cuda}"] if torch.version.cuda else []
    python = f"Python {platform.python_version()} on {platform.system()}"
    yield f"- Software: wan-sp {wan_sp.__version__}, {', '.join(versions)}, {python}"


def heading(case: Case, ranks: Sequence[RankDescription]) -> Iterator[str]:
    yield from describe_machine(ranks)
    yield (
        f"- Transformer: Wan {case.name}, {case.transformer['num_layers']} of its {case.all_blocks} blocks, "
        f"{str(case.dtype).removeprefix('torch.')}, {case.width}x{case.height}, {case.frames} frames "
        f"({case.tokens:,} tokens)"
    )
    yield f"- VAE: float32, {case.decoded_frames} frames of that size"
    yield f"- Random weights; medians of {REPEATS} repeats"
    yield ""
    yield line(_COLUMNS)
    yield "|" + "---|" * len(_COLUMNS)


def row(outcome: Outcome) -> str:
    names = outcome.workload, outcome.variant.name
    if outcome.failure:
        return line((*names, f"did not run: {outcome.failure}", "", "", "", ""))
    ratios = [stock / own for stock, own in zip(outcome.stock_seconds, outcome.seconds, strict=False)]
    is_stock = outcome.seconds is outcome.stock_seconds
    error = "not checked" if outcome.error is None else f"{outcome.error:.0e}" + ", WRONG" * outcome.is_wrong
    return line(
        (
            *names,
            f"{statistics.median(outcome.seconds):.3f}",
            f"{statistics.median(ratios):.2f}x" if ratios else "",
            f"{min(ratios):.2f} to {max(ratios):.2f}" if ratios and not is_stock else "",
            f"{outcome.peak_bytes / GIB:.1f}" if outcome.peak_bytes else "",
            "" if is_stock else error,
        )
    )


def line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |"
