"""Plan which rows each rank computes at each step, and where ranks exchange rows.

A rank that owns a band of the output works back through the steps to the rows that it needs at each. These
overlap its neighbours', by a row more at each convolution. It computes the overlap itself, which is exact and
needs no exchange. Only where that repeats too much work do the ranks fetch it from each other instead.
"""

from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

from wan_sp.vae.steps import Step

EXCHANGE_COST = 0.03
"""An exchange must save this share of a rank's arithmetic, since ranks wait for each other at it."""


class Level(NamedTuple):
    """The size of the video between two steps."""

    rate: int
    """Frames for each latent frame."""
    height: int
    width: int


class Route(NamedTuple):
    """One rank's rows at each level: before the first step, between two steps, and after the last."""

    made: list[range]
    """What it is given as input, or computes."""
    read: list[range]
    """What the next step needs. It differs only where there is an exchange."""
    products: float
    """Its multiplications for each latent frame."""


class RowPlan(NamedTuple):
    levels: Sequence[Level]
    exchanges: Collection[int]
    """The levels at which the ranks exchange rows."""
    routes: Sequence[Route]


def plan_rows(
    steps: Sequence[Step], levels: Sequence[Level], bands: Sequence[range], candidates: Sequence[int]
) -> RowPlan:
    """Return the quickest plan for these bands of latent rows that exchanges at some of the `candidates`."""
    row_costs = [
        step.products(height * width) * rate * width
        for step, (rate, height, width) in zip(steps, levels[1:], strict=True)
    ]
    total = max(band.stop for band in bands)

    def route(band: range, exchanges: Collection[int]) -> Route:
        def own(level: int) -> range:
            return range(*(edge * levels[level].height // total for edge in (band.start, band.stop)))

        made, read = [own(-1)], [own(-1)]
        for level in reversed(range(len(steps))):
            read.append(steps[level].source_rows(made[-1], levels[level].height) if band else range(0))
            made.append(own(level) if level in exchanges else read[-1])
        made, read = made[::-1], read[::-1]
        return Route(made, read, sum(cost * len(x) for cost, x in zip(row_costs, made[1:], strict=True)))

    def duration(plan: RowPlan) -> float:
        """Bands follow the ranks' speeds."""
        slowest = max(x.products / len(band) for x, band in zip(plan.routes, bands, strict=True) if band)
        return slowest * (1 + EXCHANGE_COST * len(plan.exchanges))

    most = len(candidates) if sum(map(bool, bands)) > 1 else 0
    choices = (choice for count in range(most + 1) for choice in combinations(candidates, count))
    return min((RowPlan(levels, x, [route(band, x) for band in bands]) for x in choices), key=duration)
