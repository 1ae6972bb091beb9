"""Predict the time and memory of a forward, a step or a decode, on ranks whose rates are known."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from wan_sp.sp_backend.device_speeds import read_speeds, rounded
from wan_sp.sp_backend.errors import InputError, check_choice
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.rates import GroupRates
from wan_sp.tools.planner.hardware import Link, Rates
from wan_sp.tools.planner.simulator import play
from wan_sp.tools.planner.tracing import DecoderTracer, Tracer
from wan_sp.weights import PLACEMENTS
from wan_sp.weights.division import Division


class Prediction(NamedTuple):
    seconds: float
    waiting: float
    """Of those, how long even the busiest rank stands idle."""
    memory: tuple[int, ...]
    """The bytes of each rank's weights and activations."""


class Predictor:
    """Predicts for one transformer and size of video. Its traces are kept, so later predictions are quick."""

    def __init__(self, tracer: Tracer, measured: GroupRates | None = None) -> None:
        """`measured` is what the ranks choose their exchange by, if it is not the rates of a prediction."""
        self.tracer, self._measured = tracer, measured

    def speeds(self, rates: Sequence[Rates]) -> Speeds:
        """Return how fast each rank would run a whole forward, relative to the fastest."""
        work = self.tracer.trace().work
        return rounded([1 / each.seconds(work) for each in rates])

    def step(
        self,
        rates: Sequence[Rates],
        link: Link,
        *,
        is_guided: bool = False,
        cfg_parallel: bool = False,
        speeds: Sequence[float] | None = None,
        placement: str | Division = "replicate",
        is_hidden: bool = True,
        absent: float = 0,
    ) -> Prediction:
        """Predict one forward, or the two of a guided step.

        Args:
            rates: One for each rank.
            cfg_parallel: The two passes run at once, on the first and the second half of the ranks.
            speeds: What the shares of work follow. By default, `self.speeds(rates)`.
            is_hidden: False for plain Ulysses, which computes nothing while it exchanges.
            absent: The share of the blocks that must come from the file for this step, though they are kept.
        """
        if isinstance(placement, str):
            check_choice("placement", placement, PLACEMENTS)
            placement = Division.explicit(placement, len(self.tracer.blocks))
        shares = tuple(map(float, read_speeds(speeds or self.speeds(rates), len(rates))))
        if not cfg_parallel:
            forward = partial(self._forward, rates, link, shares, placement, is_hidden)
            passes = [forward(absent), *([forward(0)] if is_guided else [])]
            return Prediction(
                sum(x.seconds for x in passes), sum(x.waiting for x in passes), passes[0].memory
            )
        if len(rates) % 2 or not is_guided:
            raise InputError("CFG parallel needs guidance and an even number of ranks; predict without it.")
        link, middle = link._replace(rate=link.rate / (1 + link.is_shared)), len(rates) // 2
        first, second = (
            self._forward(rates[cfg_group], link, shares[cfg_group], placement, is_hidden, absent)
            for cfg_group in (slice(middle), slice(middle, None))
        )
        return max(first, second)._replace(memory=first.memory + second.memory)

    def _forward(
        self,
        rates: Sequence[Rates],
        link: Link,
        speeds: Speeds,
        division: Division,
        is_hidden: bool,
        absent: float,
    ) -> Prediction:
        """Predict one forward.

        Only the first rank of each speed is traced, since it has the largest share.
        """
        speeds = tuple(speed / max(speeds) for speed in speeds)
        measured = self._measured or group_rates(rates, link)
        traces = [
            self.tracer.trace(speeds, speeds.index(speed), measured if is_hidden else None)
            for speed in speeds
        ]
        blocks, streamed = self.tracer.blocks, set(division.streamed)
        sizes = [size * (index in streamed) for index, size in enumerate(blocks)]
        seconds, waiting = play(traces, rates, link, division.placement, sizes, is_hidden)
        uploaded, idle = absent + len(streamed) / len(blocks) * (division.placement == "offload"), 0.0
        seconds += uploaded * max(own.seconds(self.tracer.merging) for own in rates)
        if absent:  # They arrive while it runs, by the same slot as its exchanges.
            from_slot = uploaded * sum(blocks) / min(own.from_host for own in rates)
            from_file = uploaded * sum(blocks) / min(own.from_file for own in rates)
            idle = max(0.0, max(from_file, from_slot + max(x.sent for x in traces) / measured.link) - seconds)
        weights = self.tracer.footprint.others + division.held_bytes(blocks, len(rates))
        return Prediction(seconds + idle, waiting + idle, tuple(weights + trace.peak for trace in traces))


def group_rates(rates: Sequence[Rates], link: Link) -> GroupRates:
    """Return what a group of these ranks would measure of itself."""
    slowest = Rates(*map(min, zip(*rates, strict=True)))
    rate = link.rate / (len(rates) if link.is_shared else 1)
    return GroupRates(
        link=rate, from_host=slowest.from_host, matmul=slowest.matmul, attention=slowest.attention
    )


def decode_rates(rates: Rates, in_16_bits: bool) -> Rates:
    """Return the rates for a decode that is traced in fp32. 16 bits halve its bytes and its convolutions."""
    gain = 1 + in_16_bits
    return rates._replace(convolution=rates.convolution * gain, elementwise=rates.elementwise * gain)


def predict_decode(
    tracer: DecoderTracer, rates: Sequence[Rates], link: Link, speeds: Speeds, in_16_bits: bool = False
) -> Prediction:
    """Predict a decode from one rank's trace. The others' bands are taken to follow their speeds."""
    trace, parts, gain = tracer.trace(speeds), [speed / max(speeds) for speed in speeds], 1 + in_16_bits
    link = link.scaled(gain / (len(rates) if link.is_shared else 1))
    rates = [decode_rates(x, in_16_bits) for x in rates]
    timing = max(
        play([trace], [own.scaled(1 / part)], link) for own, part in set(zip(rates, parts, strict=True))
    )
    return Prediction(*timing, tuple((tracer.weights + int(trace.peak * part)) // gain for part in parts))
