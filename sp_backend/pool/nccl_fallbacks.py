"""What to try when the workers cannot reach each other. Each fallback switches a transport of NCCL off."""

import os
from collections.abc import Collection
from typing import NamedTuple

from wan_sp.sp_backend.errors import Symptom, WorkerError


class NcclFallback(NamedTuple):
    variable: str
    symptom: Symptom
    """The failure that it may cure."""
    notice: str


FALLBACKS = (
    NcclFallback(
        "NCCL_SHM_DISABLE",
        Symptom.SHARED_MEMORY,
        "shared memory off, which is slow; enlarge /dev/shm (in Docker, with --shm-size=1g)",
    ),
    NcclFallback(
        "NCCL_P2P_DISABLE",
        Symptom.PEER_TO_PEER,
        "peer-to-peer transfers off; set NCCL_P2P_DISABLE=1 to skip the first attempt",
    ),
)


def fallback_for(failure: WorkerError, tried: Collection[NcclFallback]) -> NcclFallback | None:
    untried = (each for each in FALLBACKS if each not in tried and os.environ.get(each.variable) != "1")
    return next((each for each in untried if each.symptom in failure.symptoms), None)
