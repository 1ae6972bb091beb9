"""Describe the ranks, their link and their kernels, for the heading of a report."""

import importlib.metadata
import os
import platform
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

import wan_sp
from wan_sp.models.layers.formats import MXFP8, NVFP4, Format, Int8, matmul_obstacle
from wan_sp.ops import kitchen
from wan_sp.sp_backend.pool import worker
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.units import GIB

_CHECK_BYTES = 2**24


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


def survey_kernels(rank: worker.Worker) -> dict[str, str | None]:
    """Return each optional kernel, with why it cannot be used on this rank, or None."""
    device, names = rank.mesh.device, (*kitchen.KERNELS, *kitchen.DEQUANTIZERS)
    obstacles = {name: kitchen.obstacle_to(name, device, torch.float16) for name in names}
    formats = Format, Int8, MXFP8, NVFP4
    return obstacles | {
        f"{kind.name} matmul": matmul_obstacle(kind, device, torch.float16) for kind in formats
    }
