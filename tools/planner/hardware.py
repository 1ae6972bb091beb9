"""The rates of GPUs and links, and every assumption that turns a vendor's figures into them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wan_sp.sp_backend.errors import InputError, suggest
from wan_sp.sp_backend.rates import LAUNCH_SECONDS
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.counting import Work
from wan_sp.weights.division import FILL_RATE

MAX_GPUS = 64

# Hopper's kernels and the host's times are measured, and the rest is assumed. See docs/performance.md.


class Kernels(NamedTuple):
    """What a family of GPUs reaches, as multiples of its dense bf16 peak."""

    matmul: float
    attention: float
    sage: float
    """SageAttention 2's kernel alone, by its authors' figures for 32,768 tokens and heads of 128."""
    has_fp8: bool
    """If so, its fp8 peak is twice that of bf16, and it reaches the same share."""
    stock_attention: float = 1
    """The rate of the kernel that stock ComfyUI takes, over that of the fastest exact one."""
    convolution: float = 0.25
    """In fp32, and twice that in 16 bits. It is half of the TF32 peak, which is half of bf16's."""


RTX_30 = Kernels(0.95, 0.95, 134 / 71.2, has_fp8=False)
RTX_40 = Kernels(0.95, 0.95, 493 / 165.2, has_fp8=True)
RTX_50 = Kernels(0.95, 0.95, 643 / 209.5, has_fp8=True)
AMPERE = Kernels(0.75, 0.65, 170 / 154.8, has_fp8=False)
ADA = Kernels(0.75, 0.65, 0.65 * 217 / 111, has_fp8=True)  # The L20's gain over FlashAttention.
A100 = Kernels(0.75, 0.65, 278 / 312, has_fp8=False)
HOPPER = Kernels(0.75, 576 / 989, 882 / 989, has_fp8=True, stock_attention=361 / 576, convolution=0.2)

ELEMENTWISE = 0.8
"""The share of the memory's bandwidth that element-wise work reaches."""
LINK_EFFICIENCY = 0.8
"""The share of its peak that a link reaches with peer access, and a slot from pinned host memory."""
THROUGH_HOST = 12 / 31.5
"""The share of a slot's peak that GPUs without peer access reach each other at: 12 GB/s at PCIe 4.0 x16."""
LATENCY = 30e-6
"""Seconds for each exchange, whatever its size."""
CONTEXT = GIB
"""The GPU memory that the driver and CUDA's context take."""
BLOCK_LAUNCH = 10 * LAUNCH_SECONDS
"""The host's seconds for a stock block of Wan, which has ten linear layers."""
FIRST_READ = 2.4e9
"""Bytes a second at which a file's weights reach a GPU when a process first reads them."""
START_SECONDS = 4.0
"""What a first prompt takes beside its files and its work: building the models, and loading kernels."""
TEXT_ENCODER_BYTES = 6.7e9
"""UMT5 in fp8. Encoding a text takes as long as reading it."""
SAVE_RATE = 35e6
"""Pixels a second that the host encodes as H.264."""

_LANE = {3: 31.5 / 32, 4: 31.5 / 16, 5: 31.5 / 8}
"""GB/s each way for one lane of each PCIe generation."""
_WIDTHS = (1, 2, 4, 8, 16)


class Rates(NamedTuple):
    """What a rank does in a second: FLOPs, or bytes for `elementwise` and `from_host`."""

    matmul: float
    attention: float
    convolution: float
    elementwise: float
    from_host: float
    """From pinned memory."""
    fp8_matmul: float = 0.0
    sage: float = 0.0
    """These two are 0 where the kernel does not run."""
    launches: float = math.inf
    """The stock blocks that its host launches."""
    fill: float = FILL_RATE
    """The bytes of a file that its host reads into pinned memory."""

    @property
    def from_file(self) -> float:
        """Bytes a second at which wan-sp brings weights, which pass through pinned memory."""
        return min(self.from_host, self.fill)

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

    def scaled(self, factor: float) -> "Link":
        return self._replace(rate=self.rate * factor)


class Gpu(NamedTuple):
    name: str
    rates: Rates
    memory: int
    """Bytes that tensors may use."""
    device: str
    port: float = 1.0
    """How fast its own way to the others is, relative to theirs."""
    stock_attention: float = 1.0
    """See `Kernels`."""


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    link: Link
    """Among all the GPUs."""
    gpu_source: str
    link_source: str
    """Where the figures came from, in words."""

    def link_among(self, gpus: Sequence[Gpu]) -> Link:
        """Return the link among some of the GPUs. It is faster if they leave out the narrowest slot."""
        return self.link.scaled(min(gpu.port for gpu in gpus) / min(gpu.port for gpu in self.gpus))


class Specification(NamedTuple):
    tflops: float
    """Dense bf16, accumulating in fp32."""
    gib: float
    bandwidth: float
    """GB/s, as is `nvlink`."""
    kernels: Kernels = RTX_40
    generation: int = 4
    lanes: int = 16
    has_peer_access: bool = False
    nvlink: float | None = None
    """Each way."""

    @property
    def slot(self) -> float:
        """The peak GB/s of its PCIe link, each way."""
        return _LANE[self.generation] * self.lanes


SPECIFICATIONS = {
    "3060": Specification(25.5, 12, 360, RTX_30),
    "3090": Specification(71.2, 24, 936, RTX_30),
    "4060Ti": Specification(44.1, 16, 288, RTX_40, lanes=8),
    "4080": Specification(97.5, 16, 717, RTX_40),
    "4090": Specification(165.2, 24, 1008, RTX_40),
    "4090D": Specification(147.1, 24, 1008, RTX_40),
    "5080": Specification(112.6, 16, 960, RTX_50, generation=5),
    "5090": Specification(209.5, 32, 1792, RTX_50, generation=5),
    "2000Ada": Specification(48, 16, 224, ADA, lanes=8, has_peer_access=True),
    "A6000": Specification(154.8, 48, 768, AMPERE, has_peer_access=True),
    "L40S": Specification(362, 45, 864, ADA, has_peer_access=True),  # ECC takes the rest of its 48.
    "A100": Specification(312, 80, 2039, A100, nvlink=300),
    "H100": Specification(989, 80, 3350, HOPPER, generation=5, nvlink=450),
    "H200": Specification(989, 140, 4800, HOPPER, generation=5, nvlink=450),
}
"""NVIDIA's public figures. The last three are the SXM boards."""


def named_machine(text: str, slots: str = "16", pcie: str = "5") -> Machine:
    """Parse a list of GPUs such as "8x4090", "2x4090,3090" or "4x165/24/1008" (TFLOP/s, GiB, GB/s).

    `slots` and `pcie` are the slots' widths and generations, such as "x16,x4" and "4": one for all the
    GPUs, or one for each. A GPU runs at the lesser of its slot's and its own.
    """
    named = [gpu for item in text.split(",") for gpu in _parse(item.strip())]
    if len(named) > MAX_GPUS:
        raise _bad_count(text)
    widths = _for_each_gpu("--slots", slots, _WIDTHS, len(named))
    generations = _for_each_gpu("--pcie", pcie, tuple(_LANE), len(named))
    specs = [
        spec._replace(lanes=min(spec.lanes, width), generation=min(spec.generation, generation))
        for (_, spec), width, generation in zip(named, widths, generations, strict=True)
    ]
    ports, way = _ports(specs, is_uniform=len(set(named)) == 1)
    gpus = tuple(
        Gpu(
            name,
            _rates(spec),
            int(spec.gib * GIB) - CONTEXT,
            f"cuda:{index}",
            port,
            spec.kernels.stock_attention,
        )
        for index, ((name, _), spec, port) in enumerate(zip(named, specs, ports, strict=True))
    )
    return Machine(gpus, Link(min(ports) * 1e9), "assumed from their specifications", f"assumed for {way}")


def _rates(spec: Specification) -> Rates:
    peak, kernels = spec.tflops * 1e12, spec.kernels
    return Rates(
        matmul=peak * kernels.matmul,
        attention=peak * kernels.attention,
        convolution=peak * kernels.convolution,
        elementwise=spec.bandwidth * 1e9 * ELEMENTWISE,
        from_host=spec.slot * 1e9 * LINK_EFFICIENCY,
        fp8_matmul=2 * peak * kernels.matmul * kernels.has_fp8,
        sage=peak * kernels.sage,
        launches=1 / BLOCK_LAUNCH,
    )


def _ports(specs: Sequence[Specification], is_uniform: bool) -> tuple[list[float], str]:
    """Return the GB/s at which each GPU reaches the others, and the slowest one's way in words."""
    if is_uniform and (nvlink := specs[0].nvlink):
        return [nvlink * LINK_EFFICIENCY] * len(specs), "NVLink"
    is_direct, slowest = is_uniform and specs[0].has_peer_access, min(specs, key=lambda spec: spec.slot)
    share, way = (LINK_EFFICIENCY, "with peer access") if is_direct else (THROUGH_HOST, "through host memory")
    return [spec.slot * share for spec in specs], f"PCIe {slowest.generation}.0 x{slowest.lanes} {way}"


def _for_each_gpu(flag: str, text: str, allowed: Sequence[int], count: int) -> list[int]:
    known = {str(each): each for each in allowed}
    items = [item.strip().lower().removeprefix("x").removesuffix(".0") for item in text.split(",")]
    if len(items) not in (1, count) or not known.keys() >= set(items):
        raise InputError(
            f"{flag} {text!r} does not describe the {count} in --cards; "
            f"give one of {', '.join(known)} for all of them, or one for each, with commas between."
        )
    return [known[item] for item in items] * (count // len(items))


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
        tflops, gib, bandwidth = numbers
        return [(name, Specification(tflops, gib, bandwidth))] * int(count)
    known = {each.upper(): each for each in SPECIFICATIONS}
    plain = re.sub(r"NVIDIA|GEFORCE|RTX|[\s_-]", "", name.upper())
    if plain not in known:
        by_numbers = "give TFLOP/s, GiB and GB/s such as 165/24/1008"
        close = suggest(plain, SPECIFICATIONS, f"use one of {', '.join(SPECIFICATIONS)}.")
        raise InputError(f"The GPU {name!r} is not known; {by_numbers}, or {close}")
    return [(known[plain], SPECIFICATIONS[known[plain]])] * int(count)


def _bad_count(text: str) -> InputError:
    return InputError(f"{text!r} is not a number of GPUs that can be planned; name 1 to {MAX_GPUS}.")
