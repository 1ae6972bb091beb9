"""What a group's ranks have measured of their machine. Choices between exact alternatives follow it."""

from typing import NamedTuple

LAUNCH_SECONDS = 0.00035
"""The host's time to launch a block on a GPU, for each of its linear layers."""
_MIN_SPLIT_LAUNCH_SECONDS = 0.007


def split_launch(seconds: float) -> float:
    """Return the host's time to launch a split block, from that for a whole one, or 0 from 0.

    Each operator on split tokens costs about as much again, and no exchange is much cheaper than Wan's.
    """
    return seconds and max(2 * seconds, _MIN_SPLIT_LAUNCH_SECONDS)


class GroupRates(NamedTuple):
    """The slowest rank's rates, the same on every rank."""

    link: float
    """Bytes a second that reach a rank from the others, while all of them send."""
    from_host: float
    """Bytes a second that reach its device from pinned host memory."""
    matmul: float
    """FLOPs a second, in 16 bits on a GPU."""
    attention: float
    """The same for torch's attention."""
