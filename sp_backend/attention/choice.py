"""Choose what self-attention sends between the ranks: Ulysses' heads, or its input. Both are exact.

On two ranks the input is half the bytes, and a quarter in 8 bits. But each rank must then project the others'
keys and values too, or else only its own heads, and return their output. So that pays only on a slow link.
The choice follows the group's measured rates.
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
from wan_sp.sp_backend.partition import split
from wan_sp.sp_backend.rates import GroupRates, split_launch

logger = logging.getLogger(__name__)

EXCHANGE_VARIABLE = "WAN_SP_EXCHANGE"

Exchange = Literal["ulysses", "input", "8-bit input"]

_MATMUL_GAIN, _ATTENTION_GAIN = 2.0, 2.5
"""About how much faster each is in 8 bits than in the 16 that were measured, on a GeForce card."""
_PROJECTIONS_IN_A_BLOCK = 11.4
"""Wan's linear layers, counted in square ones: four and two in the attentions, and a wider feed-forward."""
_COPIES_FOR_ULYSSES, _COPIES_FOR_OWN_HEADS = 0.2, 0.3
"""The time to pack, decode and reorder, over that of a fused projection. They are from traces of H3."""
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
    fused_input: int = 0
    """The input's width, if a rank that has the input projects only its own heads."""
    density: float = 1
    """The share of the scores that its kernel computes."""
    is_staged: bool = True
    """False if its heads travel all at once, as they are, and not by Ulysses' stages."""
    in_fp8: bool = False
    """Whether `fp8_exchange` is on. It rounds heads, and never the input."""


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
    return "ulysses" if not sends_input else "8-bit input" if kernels.rounds_input else "input"


def may_send_input(size: AttentionSize, group: Group) -> bool:
    """Whether the input exchange would be chosen with some kernels."""
    wanted, rates = group.state.exchange, group.state.rates
    if group.size == 1 or wanted == "ulysses" or 0 in size.tokens:
        return False
    if size.fused_input and not all(split(range(size.heads), group.speeds)):
        return False
    return wanted == "input" or (rates is not None and _input_may_pay(size, rates))


@functools.lru_cache(maxsize=64)
def _input_may_pay(size: AttentionSize, rates: GroupRates) -> bool:
    return any(_Times(size, rates, Kernels(*flags)).input_pays for flags in product((False, True), repeat=3))


def split_gain(
    size: AttentionSize, block_values: int, group: Group, kernels: Kernels, may_send: bool, launch: float
) -> float:
    """Estimate how many times faster a group runs a block than its first rank would alone.

    Args:
        block_values: The values of the weights by which the block multiplies each token.
        may_send: Whether the model can take the input exchange.
        launch: The host's seconds to launch the block alone, or 0 if they bound nothing.
    """
    if (rates := group.state.rates) is None:
        return 1
    times = _Times(size, rates, kernels, block_values / size.width**2)
    exchange = min(times.ulysses, times.input) if may_send and may_send_input(size, group) else times.ulysses
    work = times.alone * min(group.speeds)  # The rates are the slowest rank's.
    alone, together = work / group.speeds[0], work / sum(group.speeds) + exchange
    return max(alone, launch) / max(together, split_launch(launch))


class _Times:
    """Estimates, in seconds for one block on the rank with the most tokens."""

    def __init__(
        self,
        size: AttentionSize,
        rates: GroupRates,
        kernels: Kernels,
        projections: float = _PROJECTIONS_IN_A_BLOCK,
    ) -> None:
        own, whole, values = max(size.tokens), sum(size.tokens), size.batch * size.width
        projection = 2 * values * size.width / (rates.matmul * _MATMUL_GAIN**kernels.rounds_input)
        attention = 4 * values * own * whole / (rates.attention * _ATTENTION_GAIN**kernels.is_8_bit)
        attention *= size.density
        self.alone = (attention + projections * own * projection) * whole / own
        """What the block takes a rank that works alone."""
        self.saved = self.alone * (1 - own / whole)
        """What the other ranks take off that."""

        def beyond_attention(transfer: float) -> float:
            """All but one group of heads hide behind attention, if the link keeps up."""
            exposed = 1 / max(1, min(HEAD_GROUPS, size.heads // len(size.tokens)))
            return max(transfer * exposed, transfer - attention * (1 - exposed))

        itemsize = 1 if size.in_fp8 and size.is_staged else size.itemsize
        one_role = values * own * (whole - own) / whole * itemsize / rates.link
        self.ulysses = beyond_attention(4 * one_role) if size.is_staged else 4 * one_role
        """What Ulysses costs."""

        transfer = values * (whole - own) * (1 if kernels.rounds_input else size.itemsize) / rates.link
        extra, hidden = 2 * (whole - own) * projection, 3 * own * projection
        before_the_last_piece = 1 - (whole - own) / whole / PIECES
        if size.fused_input:
            late = max(0.0, transfer - hidden * before_the_last_piece) * size.fused_input / size.width
            cost = late + _COPIES_FOR_OWN_HEADS * hidden + beyond_attention(one_role)
            self.ulysses += _COPIES_FOR_ULYSSES * hidden
        else:
            hidden += (attention + extra) * before_the_last_piece * kernels.attends_in_pieces
            probe = attention * (whole / own + 1) / size.heads * kernels.is_probed
            cost = extra + probe + max(0.0, transfer - hidden)
        self.input = cost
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
