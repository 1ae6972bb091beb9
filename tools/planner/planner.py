"""Try each way to make a video on a machine, and choose one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.baseline import Baseline, Denoising
from wan_sp.tools.planner.hardware import Gpu, Link, Machine
from wan_sp.tools.planner.predictor import Prediction, Predictor, predict_decode
from wan_sp.tools.planner.tracing import DecoderTracer
from wan_sp.tools.planner.workload import ForwardWorkload, VideoWorkload
from wan_sp.weights import PLACEMENTS

_AS_GOOD = 1.01
"""A simpler way is preferred while it takes no more than this times as long as the best."""

_Rank = tuple[float, Gpu]
"""A GPU with its relative speed."""


@dataclass(frozen=True)
class Candidate:
    """Settings, and what is predicted of them."""

    gpus: tuple[Gpu, ...]
    """In the order of the ranks."""
    speeds: Speeds
    cfg_parallel: bool
    placement: str
    denoising: Prediction
    decode: Prediction
    is_cold: bool = False
    """Whether the experts evict each other. `denoising` then includes bringing each back."""

    @property
    def seconds(self) -> float:
        return self.denoising.seconds + self.decode.seconds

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
        options |= {"cfg_parallel": self.cfg_parallel, "weight_placement": self.placement}
        options["vae_split"] = "rows" if len(self.gpus) > 1 else "off"
        if len(set(self.speeds)) > 1:
            options["device_speeds"] = self.speeds
        return options


class Stock(NamedTuple):
    """What is predicted of one GPU in stock ComfyUI."""

    denoising: Denoising
    decode: float

    @property
    def seconds(self) -> float:
        return self.denoising.seconds + self.decode


class Planner:
    def __init__(self, video: VideoWorkload) -> None:
        self.video = video
        self.predictor = Predictor(video.forward)
        self._decoder = DecoderTracer(video.vae, video.forward.latents)

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.video, self.predictor.tracer)

    def stock(self, gpu: Gpu) -> Stock:
        """Predict stock ComfyUI. Its decode is taken to be as lean as ours."""
        decode = self._decode([(1.0, gpu)], Link(1.0), in_comfyui=True)
        return Stock(self.baseline.denoising(gpu), decode.seconds)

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
            candidates.append(self.best_placed(ranks, link, cfg_parallel=False))
            if self.video.is_guided and len(ranks) % 2 == 0:
                candidates.append(self.best_placed(_balanced(ranks), link, cfg_parallel=True))
        return candidates

    def best_placed(self, ranks: Sequence[_Rank], link: Link, cfg_parallel: bool) -> Candidate:
        """Return the candidate with the fastest placement that fits, or with "offload" if none does."""
        video, (speeds, gpus) = self.video, zip(*ranks, strict=True)
        rates, candidates = [gpu.rates for gpu in gpus], []
        decode, in_group = (
            self._decode(ranks, link, video.forward.in_comfyui),
            len(gpus) // (1 + cfg_parallel),
        )
        predict = partial(
            self.predictor.step,
            rates,
            link,
            is_guided=video.is_guided,
            cfg_parallel=cfg_parallel,
            speeds=speeds,
        )
        for placement in PLACEMENTS:
            if placement != "shard" or in_group > 1:
                first = step = predict(placement=placement)
                if is_cold := self._is_cold(gpus, step, placement, in_group):
                    first = predict(placement=placement, is_cold=True)
                steps = [first] * video.experts + [step] * (video.steps - video.experts)
                denoising = _total(steps * video.segments)
                candidates.append(
                    Candidate(gpus, speeds, cfg_parallel, placement, denoising, decode, is_cold)
                )
        return _first_of_the_fastest(candidates) or candidates[-1]

    def _is_cold(self, gpus: Sequence[Gpu], step: Prediction, placement: str, in_group: int) -> bool:
        """Whether some GPU cannot hold all the experts, which it is meant to keep."""
        others = self.predictor.tracer.weights(placement, in_group) * (self.video.experts - 1)
        lacks = (
            need + others + HEADROOM_BYTES > gpu.memory for gpu, need in zip(gpus, step.memory, strict=True)
        )
        return placement != "offload" and others > 0 and any(lacks)

    def _decode(self, ranks: Sequence[_Rank], link: Link, in_comfyui: bool) -> Prediction:
        speeds, rates = tuple(speed for speed, _ in ranks), [gpu.rates for _, gpu in ranks]
        in_16_bits = in_comfyui and self.video.forward.dtype.itemsize == 2
        return _total([predict_decode(self._decoder, rates, link, speeds, in_16_bits)] * self.video.segments)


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
