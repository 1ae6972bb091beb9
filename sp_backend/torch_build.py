"""Check for the parts of torch.distributed that some builds of PyTorch lack, above all those for Windows."""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from wan_sp.sp_backend.errors import InputError, UnsupportedError


def is_world_initialized() -> bool:
    """Whether the default process group exists. A build without torch.distributed cannot even be asked."""
    return dist.is_available() and dist.is_initialized()


def is_nccl_built() -> bool:
    return dist.is_available() and dist.is_nccl_available()


def check_distributed(what: str, otherwise: str = "") -> None:
    """Raise if PyTorch has no torch.distributed. `what` needs it, and `otherwise` does not."""
    if not dist.is_available():
        raise UnsupportedError(
            f"{what} needs torch.distributed, which PyTorch {torch.__version__} was built without, as ROCm's "
            f"builds for Windows are; use a build that has it, such as one for Linux"
            + (f", or {otherwise}." if otherwise else ".")
        )


def check_gloo() -> None:
    """Raise unless ranks can reach each other over gloo, which carries their control messages."""
    check_distributed("Using several ranks", "set sp_degree to 1")
    if not _has_gloo_transport():
        raise UnsupportedError(
            f"Using several ranks needs a gloo transport, and PyTorch {torch.__version__} has none that can "
            "be used, as with 2.10.0 for Windows; install PyTorch 2.11 or later and leave "
            "GLOO_DEVICE_TRANSPORT unset, or set sp_degree to 1."
        )


@functools.cache
def _has_gloo_transport() -> bool:
    if not dist.is_gloo_available():
        return False
    if sys.platform != "win32":  # Elsewhere gloo does not compile without one.
        return True
    try:
        dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    except RuntimeError as error:  # Any other fault is for the ranks to meet and report.
        return "unsupported gloo device" not in str(error)
    return True


@functools.cache
def avoid_libuv_store() -> None:
    """Where PyTorch has no libuv store, make `TCPStore` default to its older backend from now on.

    That is on Windows before 2.16, where torchrun and its ranks ask for libuv anyway, and ignore `USE_LIBUV`.
    From 2.16 those builds have it, and there is no other backend.
    """
    if sys.platform == "win32" and torch.__version__ < "2.16.dev0":
        dist.TCPStore.__init__ = functools.partialmethod(dist.TCPStore.__init__, use_libuv=False)


def store_path(path: str) -> Any:
    """Return a path as `FileStore` must be given it. On Windows it opens files by their ANSI names."""
    if sys.platform != "win32" or path.isascii():
        return path
    try:
        return path.encode("mbcs")  # torch passes bytes on as they are.
    except UnicodeEncodeError as error:
        raise InputError(
            f"PyTorch cannot open a file in {path!r}; set TMPDIR to a folder with an ASCII name."
        ) from error
