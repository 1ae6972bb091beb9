"""Try each way to make a video on a machine, and choose one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.memory import HEADROOM_BYTES, spared_for
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.baseline import Baseline, Denoising
from wan_sp.tools.planner.hardware import (
    FIRST_READ,
    SAVE_RATE,
    START_SECONDS,
    TEXT_ENCODER_BYTES,
    Gpu,
    Link,
    Machine,
)
from wan_sp.tools.planner.predictor import Prediction, Predictor, decode_rates, group_rates, predict_decode
from wan_sp.tools.planner.tracing import DecoderTracer, TransformerTracer
from wan_sp.tools.planner.workload import ForwardWorkload, VideoWorkload
from wan_sp.weights.division import Division, slot_bytes
from wan_sp.weights.placement_choice import Demand, Run, best_division

_AS_GOOD = 1.01
"""A simpler way is preferred while it takes no more than this times as long as the best."""
_START = START_SECONDS + TEXT_ENCODER_BYTES / FIRST_READ

_Rank = tuple[float, Gpu]
"""A GPU with its relative speed."""


@dataclass(frozen=True)
class Candidate:
    """Settings, and what is predicted of them."""

    gpus: tuple[Gpu, ...]
    """In the order of the ranks."""
    speeds: Speeds
    cfg_parallel: bool
    division: Division
    """Of an expert's weights, as the placement "auto" makes it."""
    denoising: Prediction
    decode: Prediction
    save: float
    loading: float
    """The seconds that the first prompt takes beyond a later one."""
    is_cold: bool = False
    """Whether the experts evict each other. `denoising` then includes bringing each back."""

    @property
    def seconds(self) -> float:
        """Of a prompt with a new seed, up to the saved file."""
        return self.denoising.seconds + self.decode.seconds + self.save

    @property
    def memory(self) -> tuple[int, ...]:
        """The peak bytes on each GPU. The transformer is evicted for the VAE if need be."""
        return tuple(map(max, self.denoising.memory, self.decode.memory))

    @property
    def lacks(self) -> int:
        """The bytes by which the tightest GPU is too small."""
        return max(
            0, *(need + HEADROOM_BYTES - gpu.memory for need, gpu in zip(self.memory, self.gpus, strict=True))
        )

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `from_pretrained`."""
        options: dict[str, Any] = {"sp_degree": len(self.gpus)}
        devices = [gpu.device for gpu in self.gpus]
        if devices != [f"cuda:{rank}" for rank in range(len(devices))]:
            options["devices"] = "cpu" if devices[0] == "cpu" else ",".join(devices)
        options["cfg_parallel"] = self.cfg_parallel
        options["vae_split"] = "rows" if len(self.gpus) > 1 else "off"
        if len(set(self.speeds)) > 1:
            options["device_speeds"] = self.speeds
        return options


class Stock(NamedTuple):
    """What is predicted of one GPU in stock ComfyUI."""

    denoising: Denoising
    decode: float
    save: float

    @property
    def seconds(self) -> float:
        return self.denoising.seconds + self.decode + self.save

    @property
    def loading(self) -> float:
        return _START + self.denoising.first - self.denoising.seconds


class Planner:
    def __init__(self, video: VideoWorkload) -> None:
        self.video = video
        self.tracer = TransformerTracer(video.forward)
        self.predictor = Predictor(self.tracer)
        self._decoder = DecoderTracer(video.vae, video.forward.latents)
        self._save = video.width * video.height * video.frames / SAVE_RATE

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.video, self.tracer)

    def stock(self, gpu: Gpu) -> Stock:
        """Predict stock ComfyUI."""
        decode = decode_rates(gpu.rates, self.video.forward.dtype.itemsize == 2).seconds(self._decoder.stock)
        return Stock(self.baseline.denoising(gpu), decode * self.video.segments, self._save)

    def candidates(self, machine: Machine) -> list[Candidate]:
        """Predict each degree, with and without CFG parallel, whether or not it fits.

        The first is one GPU.
        """
        check_kernels(self.video.forward, machine)
        speeds = self.predictor.speeds([gpu.rates for gpu in machine.gpus])
        ranked = sorted(zip(speeds, machine.gpus, strict=True), key=lambda each: (-each[0], -each[1].port))
        candidates = []
        for ranks in (ranked[:degree] for degree in _degrees(ranked)):
            link = machine.link_among([gpu for _, gpu in ranks])
            candidates.append(self.predict(ranks, link, cfg_parallel=False))
            if self.video.is_guided and len(ranks) % 2 == 0:
                candidates.append(self.predict(_balanced(ranks), link, cfg_parallel=True))
        return candidates

    def predict(self, ranks: Sequence[_Rank], link: Link, cfg_parallel: bool) -> Candidate:
        """Predict the prompt on these ranks, with the weights where the placement "auto" would put them."""
        video, (speeds, gpus), decode = self.video, zip(*ranks, strict=True), self._decode(ranks, link)
        rates, in_group = [gpu.rates for gpu in gpus], len(gpus) // (1 + cfg_parallel)
        step = partial(
            self.predictor.step,
            link=link,
            is_guided=video.is_guided,
            cfg_parallel=cfg_parallel,
            speeds=speeds,
        )
        whole = self.tracer.weights("replicate", 1)
        activations = [need - whole + HEADROOM_BYTES for need in step(rates).memory]
        room, need = min((gpu.memory - need, need) for gpu, need in zip(gpus, activations, strict=True))
        division = self._division(room, need, max(decode.memory), in_group, group_rates(rates, link))
        absent, step = self._evicted(division, room, in_group), partial(step, placement=division)
        warm, returning = step(rates), step(rates, absent=absent)
        denoising = _total(
            ([returning] * video.experts + [warm] * (video.steps - video.experts)) * video.segments
        )
        unread = [x._replace(fill=FIRST_READ) for x in rates]
        loading = _START + video.experts * (step(unread, absent=_kept(division)).seconds - returning.seconds)
        return Candidate(
            gpus, speeds, cfg_parallel, division, denoising, decode, self._save, loading, absent > 0
        )

    def _division(self, room: int, activations: int, decode: int, ranks: int, rates: GroupRates) -> Division:
        video, tracer, vae = self.video, self.tracer, self._decoder.weights
        demand = Demand(activations, tracer.tokens // ranks, 1 / video.experts)
        spared = spared_for([vae], [decode - vae + HEADROOM_BYTES], room, activations)
        run = Run(
            video.steps * (1 + video.is_guided) // video.experts, is_whole=False, may_stream=lambda: True
        )
        return best_division(tracer.footprint, demand, room, spared, ranks, rates, run)

    def _evicted(self, division: Division, room: int, ranks: int) -> float:
        """Return the share of an expert's blocks that it gives up while the other runs."""
        footprint = self.tracer.footprint
        slots = slot_bytes(footprint.blocks) * bool(division.streamed)
        held = division.held_bytes(footprint.blocks, ranks) - slots
        excess = self.video.experts * (held + footprint.others) + slots - room
        return (
            _kept(division) * min(1, excess / held) if self.video.experts > 1 and min(held, excess) > 0 else 0
        )

    def _decode(self, ranks: Sequence[_Rank], link: Link) -> Prediction:
        speeds, rates = tuple(speed for speed, _ in ranks), [gpu.rates for _, gpu in ranks]
        in_16_bits = self.video.forward.in_comfyui and self.video.forward.dtype.itemsize == 2
        return _total([predict_decode(self._decoder, rates, link, speeds, in_16_bits)] * self.video.segments)


def _kept(division: Division) -> float:
    """Return the share of the blocks that stay on the GPUs, whole or in shards."""
    return division.resident / division.blocks if division.placement == "offload" else 1


def check_kernels(forward: ForwardWorkload, machine: Machine) -> None:
    """Refuse a kernel that one of the GPUs does not run."""
    for gpu in machine.gpus:
        if forward.fp8_matmul and not gpu.rates.fp8_matmul:
            raise InputError(
                f"The {gpu.name} has no fp8 matmul (RTX 40 and later do); leave out --fp8-matmul."
            )
        if forward.is_sage and not gpu.rates.sage:
            raise InputError(
                f"SageAttention does not run on the {gpu.name}, so it cannot be measured; "
                "install sageattention 2, or name GPUs with --cards."
            )


def choose(candidates: Sequence[Candidate]) -> Candidate:
    """Return the first candidate that fits and is about as fast as any that does."""
    if candidate := _first_of_the_fastest(candidates):
        return candidate
    nearest = min(candidates, key=lambda candidate: candidate.lacks)
    what, remedy = "transformer", "a smaller video or more GPUs"
    if max(nearest.decode.memory) > max(nearest.denoising.memory):
        what, remedy = "VAE", "a smaller image, more GPUs, or vae.enable_tiling()"
    lacks = max(0.1, nearest.lacks / GIB)
    raise InputError(f"The {what} is predicted to lack at least {lacks:.1f} GiB on these GPUs; try {remedy}.")


def _first_of_the_fastest(candidates: Sequence[Candidate]) -> Candidate | None:
    fitting = [candidate for candidate in candidates if not candidate.lacks]
    return next((a for a in fitting if all(a.seconds <= b.seconds * _AS_GOOD for b in fitting)), None)


def _degrees(ranked: Sequence[_Rank]) -> Iterator[int]:
    """Yield the degrees to try: powers of two, all, and each before a much slower GPU or a narrower slot."""
    for degree in range(1, len(ranked) + 1):
        if degree.bit_count() == 1 or degree == len(ranked):
            yield degree
        else:
            (speed, gpu), narrowest = ranked[degree], min(gpu.port for _, gpu in ranked[:degree])
            if speed < 0.8 * ranked[degree - 1][0] or gpu.port < narrowest:
                yield degree


def _balanced(fastest_first: Sequence[_Rank]) -> Sequence[_Rank]:
    """Order the ranks so that the two CFG groups are about equally fast."""
    if fastest_first[0][0] == fastest_first[-1][0]:
        return fastest_first
    groups: tuple[list[_Rank], list[_Rank]] = ([], [])
    for rank in fastest_first:
        unfilled = [cfg_group for cfg_group in groups if 2 * len(cfg_group) < len(fastest_first)]
        min(unfilled, key=lambda cfg_group: sum(speed for speed, _ in cfg_group)).append(rank)
    return groups[0] + groups[1]


def _total(parts: Sequence[Prediction]) -> Prediction:
    return Prediction(sum(x.seconds for x in parts), sum(x.waiting for x in parts), parts[0].memory)
