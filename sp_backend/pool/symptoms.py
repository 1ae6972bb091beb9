"""Classify a worker's exception in the worker itself, so that no caller has to read its message.

NCCL and torch's CPU allocator raise general exception types, and only their text tells the cause.
"""

import ctypes

from wan_sp.sp_backend.errors import Symptom, qualified_name
from wan_sp.sp_backend.link_check import CorruptedError
from wan_sp.sp_backend.torch_internals import LIBRARY_FILE

_NO_HOST_MEMORY = ("can't allocate memory", "DefaultCPUAllocator: not enough memory")  # POSIX, and Windows.


def types_of(error: BaseException) -> frozenset[str]:
    """The qualified names of the exception's class and its bases.

    Names are sent because the caller may be unable to import or unpickle the class itself.
    """
    names = frozenset(map(qualified_name, type(error).__mro__))
    inner = getattr(error, "inner_exception", None)  # torch.compile wraps what its backend raises.
    return names | types_of(inner) if isinstance(inner, BaseException) else names


def omitted_nccl_cause(error: BaseException) -> str:
    """Return NCCL's own account of a failure if torch's exception leaves it out, or else an empty string.

    When a communicator fails to start, torch's NCCL backend from 2.15 names only the kind of error, such as
    "unhandled system error". That says nothing of shared memory or of peer access.
    """
    cause = _last_nccl_error() if "NCCL" in str(error) else ""
    return "" if cause in str(error) else cause


def _last_nccl_error() -> str:
    """Call `ncclGetLastError`, which torch does not expose, in the NCCL that torch has loaded."""
    function = getattr(ctypes.CDLL(LIBRARY_FILE), "ncclGetLastError", None)
    if function is None:
        return ""
    function.restype = ctypes.c_char_p
    return (function(None) or b"").decode(errors="replace").strip()


def symptoms_of(error: BaseException, traceback: str) -> frozenset[Symptom]:
    """What the exception points to. NCCL's words may be in a chained one, so its traceback is searched."""
    is_shown = {
        Symptom.HOST_OUT_OF_MEMORY: any(words in str(error) for words in _NO_HOST_MEMORY),
        Symptom.SHARED_MEMORY: "/dev/shm" in traceback,
        Symptom.PEER_TO_PEER: isinstance(error, CorruptedError) or "peer access" in traceback,
    }
    return frozenset(symptom for symptom in Symptom if is_shown[symptom])
