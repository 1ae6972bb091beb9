"""The rates of GPUs and links, and every assumption that turns a vendor's figures into them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wan_sp.sp_backend.errors import InputError, suggest
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.counting import Kind, Work

MAX_GPUS = 64

# Assumptions. None was measured by us on a GPU, or fitted to published timings.

EFFICIENCY: Mapping[Kind, float] = {
    "matmul": 0.75,
    "attention": 0.65,
    "convolution": 0.25,
    "elementwise": 0.8,
}
"""The share that is reached of the dense bf16 peak, or for element-wise work of the memory's bandwidth.

The VAE's convolutions are in fp32, and are taken to reach half of the TF32 peak, itself half of bf16's.
"""
LINK_EFFICIENCY = 0.8
THROUGH_HOST = 0.5
"""What is left of a link when bytes are staged in host memory: without peer access, and from a file."""
LATENCY = 30e-6
"""Seconds for each exchange, whatever its size."""
CONTEXT = GIB
"""The GPU memory that the driver and CUDA's context take."""


class Rates(NamedTuple):
    """What a rank does in a second: FLOPs, or bytes for the last two."""

    matmul: float
    attention: float
    convolution: float
    elementwise: float
    from_host: float

    def seconds(self, work: Work) -> float:
        return sum(amount / getattr(self, kind) for kind, amount in work.items())

    def scaled(self, factor: float) -> "Rates":
        return Rates(*(rate * factor for rate in self))


class Link(NamedTuple):
    rate: float
    """Bytes a second that each rank sends, while it receives as many."""
    latency: float = LATENCY
    is_shared: bool = False
    """Whether `rate` is instead that of all ranks together, as on a loopback that is held."""


class Gpu(NamedTuple):
    name: str
    rates: Rates
    memory: int
    """Bytes that tensors may use."""
    device: str


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    link: Link
    gpu_source: str
    link_source: str
    """Where the figures came from, in words."""


class Specification(NamedTuple):
    tflops: float
    """Dense bf16, accumulating in fp32."""
    gib: float
    bandwidth: float
    """GB/s, as are the others."""
    slot: float = 31.5
    """PCIe, each way: 15.8 for 4.0 x8, 31.5 for 4.0 x16, 63 for 5.0 x16."""
    peers: float | None = None
    """NVLink or PCIe, each way, if GPUs reach each other's memory."""


SPECIFICATIONS = {
    "3060": Specification(25.5, 12, 360),
    "3090": Specification(71.2, 24, 936),
    "4060Ti": Specification(44.1, 16, 288, 15.8),
    "4080": Specification(97.5, 16, 717),
    "4090": Specification(165.2, 24, 1008),
    "4090D": Specification(147.1, 24, 1008),
    "5080": Specification(112.6, 16, 960, 63),
    "5090": Specification(209.5, 32, 1792, 63),
    "2000Ada": Specification(48, 16, 224, 15.8, 15.8),
    "A6000": Specification(154.8, 48, 768, 31.5, 31.5),
    "L40S": Specification(362, 45, 864, 31.5, 31.5),  # ECC takes the rest of its 48.
    "A100": Specification(312, 80, 2039, 31.5, 300),
    "H100": Specification(989, 80, 3350, 63, 450),
    "H200": Specification(989, 140, 4800, 63, 450),
}
"""NVIDIA's public figures. The last three are the SXM boards."""


def named_machine(text: str) -> Machine:
    """Parse a list of GPUs such as "8x4090", "2x4090,3090" or "4x165/24/1008" (TFLOP/s, GiB, GB/s)."""
    named = [gpu for item in text.split(",") for gpu in _parse(item.strip())]
    if len(named) > MAX_GPUS:
        raise _bad_count(text)
    gpus = tuple(
        Gpu(name, _rates(spec), int(spec.gib * GIB) - CONTEXT, f"cuda:{index}")
        for index, (name, spec) in enumerate(named)
    )
    peak, way = _slowest_link([spec for _, spec in named], is_uniform=len(set(named)) == 1)
    link = Link(peak * 1e9 * LINK_EFFICIENCY)
    return Machine(gpus, link, "assumed from their specifications", f"assumed for {way}")


def _rates(spec: Specification) -> Rates:
    peaks = {
        kind: spec.bandwidth * 1e9 if kind == "elementwise" else spec.tflops * 1e12 for kind in EFFICIENCY
    }
    reached = {str(kind): peaks[kind] * share for kind, share in EFFICIENCY.items()}
    return Rates(**reached, from_host=spec.slot * 1e9 * LINK_EFFICIENCY * THROUGH_HOST)


def _slowest_link(specs: Sequence[Specification], is_uniform: bool) -> tuple[float, str]:
    if is_uniform and (peers := specs[0].peers):
        return peers, "NVLink" if peers > specs[0].slot else "PCIe with peer access"
    return min(
        spec.slot for spec in specs
    ) * THROUGH_HOST, "PCIe through host memory, all slots at full width"


def _parse(item: str) -> list[tuple[str, Specification]]:
    counted = re.fullmatch(r"([0-9]+)\s*x\s*(.*)", item, re.IGNORECASE)
    count, name = (float(counted[1]), counted[2]) if counted else (1, item)
    if not 1 <= count <= MAX_GPUS:
        raise _bad_count(item)
    if "/" in name:
        is_numbers = re.fullmatch("/".join([r"[0-9]{1,6}(\.[0-9]{1,6})?"] * 3), name)
        if not is_numbers or not all(numbers := [float(part) for part in name.split("/")]):
            raise InputError(
                f"The GPU {name!r} is not three positive numbers; give its dense bf16 TFLOP/s, "
                "its GiB and its memory's GB/s, such as 165/24/1008."
            )
        return [(name, Specification(*numbers))] * int(count)
    known = {each.upper(): each for each in SPECIFICATIONS}
    plain = re.sub(r"NVIDIA|GEFORCE|RTX|[\s_-]", "", name.upper())
    if plain not in known:
        by_numbers = "give TFLOP/s, GiB and GB/s such as 165/24/1008"
        close = suggest(plain, SPECIFICATIONS, f"use one of {', '.join(SPECIFICATIONS)}.")
        raise InputError(f"The GPU {name!r} is not known; {by_numbers}, or {close}")
    return [(known[plain], SPECIFICATIONS[known[plain]])] * int(count)


def _bad_count(text: str) -> InputError:
    return InputError(f"{text!r} is not a number of GPUs that can be planned; name 1 to {MAX_GPUS}.")
