"""Choose what self-attention sends between the ranks: Ulysses' heads, or its input. Both are exact.

On two ranks the input is half the bytes, and a quarter in fp8. But each rank must then project the others'
keys and values too, so that pays only on a slow link. The choice follows the group's measured rates.
"""

import functools
import logging
import os
from collections.abc import Callable
from itertools import product
from typing import Literal, NamedTuple

from wan_sp.sp_backend.attention.plan import HEAD_GROUPS
from wan_sp.sp_backend.attention.ulysses import PIECES
from wan_sp.sp_backend.attention.vote import Kernels
from wan_sp.sp_backend.errors import check_choice
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.rates import GroupRates

logger = logging.getLogger(__name__)

EXCHANGE_VARIABLE = "WAN_SP_EXCHANGE"

Exchange = Literal["ulysses", "input", "fp8 input"]

_LOW_BIT_GAIN = 2.0
"""About how much faster an 8-bit matmul or attention is than the 16-bit one that was measured."""
_PROJECTIONS_IN_A_BLOCK = 11.4
"""Wan's linear layers, counted in square ones: four and two in the attentions, and a wider feed-forward."""
MIN_GAIN_SECONDS = 0.002
"""A smaller difference in a block is within the error of these estimates."""


class AttentionSize(NamedTuple):
    """The size of one self-attention, which is the same on all ranks."""

    batch: int
    tokens: tuple[int, ...]
    """How many each rank owns."""
    heads: int
    width: int
    itemsize: int


def read_exchange() -> str:
    """Return the exchange that `WAN_SP_EXCHANGE` asks for."""
    wanted = os.environ.get(EXCHANGE_VARIABLE, "").strip().lower() or "auto"
    check_choice(EXCHANGE_VARIABLE, wanted, ("auto", "ulysses", "input"))
    return wanted


def choose_exchange(size: AttentionSize, group: Group, agree: Callable[[], Kernels] | None) -> Exchange:
    """Return the faster exchange, and warn if even that loses to one rank. All ranks get the same answer.

    `agree` returns the result of the ranks' `Vote`, and is called only if the answer depends on it. It is
    None where only Ulysses will do.
    """
    kernels, rates, sends_input = Kernels(), group.state.rates, False
    if agree and may_send_input(size, group):
        kernels = agree()
        is_forced = group.state.exchange == "input"
        sends_input = is_forced or (rates is not None and _Times(size, rates, kernels).input_pays)
    if rates is not None and group.is_leader:
        times = _Times(size, rates, kernels)
        if (times.input if sends_input else times.ulysses) > times.saved + MIN_GAIN_SECONDS:
            _warn_slower_than_one(group.size, rates.link)
    return "ulysses" if not sends_input else "fp8 input" if kernels.rounds_to_fp8 else "input"


def may_send_input(size: AttentionSize, group: Group) -> bool:
    """Whether the input exchange would be chosen with some kernels."""
    wanted, rates = group.state.exchange, group.state.rates
    if group.size == 1 or wanted == "ulysses" or 0 in size.tokens:
        return False
    return wanted == "input" or (rates is not None and _input_may_pay(size, rates))


@functools.lru_cache(maxsize=64)
def _input_may_pay(size: AttentionSize, rates: GroupRates) -> bool:
    return any(_Times(size, rates, Kernels(*flags)).input_pays for flags in product((False, True), repeat=3))


class _Times:
    """Estimates, in seconds for one block on the rank with the most tokens."""

    def __init__(self, size: AttentionSize, rates: GroupRates, kernels: Kernels) -> None:
        own, whole, values = max(size.tokens), sum(size.tokens), size.batch * size.width
        projection = 2 * values * size.width / (rates.matmul * _LOW_BIT_GAIN**kernels.rounds_to_fp8)
        attention = 4 * values * own * whole / (rates.attention * _LOW_BIT_GAIN**kernels.is_8_bit)
        self.saved = (attention + _PROJECTIONS_IN_A_BLOCK * own * projection) * (whole / own - 1)
        """What the other ranks take off one that works alone."""

        transfer = 4 * values * own * (whole - own) / whole * size.itemsize / rates.link
        exposed = 1 / max(1, min(HEAD_GROUPS, size.heads // len(size.tokens)))
        self.ulysses = max(transfer * exposed, transfer - attention * (1 - exposed))
        """What Ulysses costs. It hides all but one group of heads behind attention, if the link keeps up."""

        transfer = values * (whole - own) * (1 if kernels.rounds_to_fp8 else size.itemsize) / rates.link
        extra, hidden = 2 * (whole - own) * projection, 3 * own * projection
        if kernels.attends_in_pieces:
            hidden += (attention + extra) * (1 - (whole - own) / whole / PIECES)
        probe = attention * (whole / own + 1) / size.heads * kernels.is_probed
        self.input = extra + probe + max(0.0, transfer - hidden)
        """What the input exchange costs."""

    @property
    def input_pays(self) -> bool:
        return self.input + MIN_GAIN_SECONDS < self.ulysses


@functools.cache
def _warn_slower_than_one(ranks: int, link: float) -> None:
    logger.warning(
        "The link between the GPUs carries only %.2g GB/s, so for this video %d are likely to be slower than "
        "one. Put each card in a wider slot, with no riser; or use guidance, whose two passes need no link; "
        "or turn on fp8_exchange, which is approximate; or give each card a video of its own.",
        link / 1e9,
        ranks,
    )
