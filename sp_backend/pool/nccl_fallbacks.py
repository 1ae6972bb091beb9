"""What to try when the workers cannot reach each other. Each remedy switches a transport of NCCL off."""

import os
from collections.abc import Collection
from typing import NamedTuple

from wan_sp.sp_backend.errors import WorkerError


class Remedy(NamedTuple):
    variable: str
    signs: tuple[str, ...]
    """Words in the errors that it may cure."""
    notice: str


SILENCE = "did not reach each other"

REMEDIES = (
    Remedy(
        "NCCL_SHM_DISABLE",
        ("/dev/shm", "SIGBUS"),
        "shared memory off, which is slow; enlarge /dev/shm (in Docker, with --shm-size=1g)",
    ),
    Remedy(
        "NCCL_P2P_DISABLE",
        (SILENCE, "CorruptedError", "peer access"),
        "peer-to-peer transfers off; set NCCL_P2P_DISABLE=1 to skip the first attempt",
    ),
)


def remedy_for(failure: WorkerError, tried: Collection[Remedy]) -> Remedy | None:
    untried = (each for each in REMEDIES if each not in tried and os.environ.get(each.variable) != "1")
    return next((each for each in untried if any(sign in str(failure) for sign in each.signs)), None)
