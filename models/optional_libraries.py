"""Keep a broken optional library, such as a flash-attn built for another PyTorch, from stopping wan-sp.

diffusers imports each attention package that is installed. This module must work before diffusers is
imported, so it holds the private names that it needs itself.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import traceback

from wan_sp.ops.attention import FLASH, FLASH_3, SAGE, XFORMERS
from wan_sp.sp_backend.imports import broken_modules

logger = logging.getLogger(__name__)

_KERNELS = {
    FLASH.module: "_flash_attn_available",
    FLASH_3.module: "_flash_attn_3_available",
    SAGE.module: "_sageattention_available",
    XFORMERS.module: "_xformers_available",
    "aiter": "_aiter_available",
}
"""Each module that diffusers imports, and its flag in `diffusers.utils.import_utils`."""
_OPTIONAL = {
    *(module.partition(".")[0] for module in _KERNELS),
    *("apex", "bitsandbytes", "deepspeed", "kernels", "tensorflow", "timm", "torchao", "triton"),
}


@functools.cache
def disable_broken_kernels() -> None:
    """Have diffusers, here and in later workers, do without attention packages that cannot be imported."""
    for module, flag in _KERNELS.items():
        package = module.partition(".")[0]
        try:
            if importlib.util.find_spec(package):
                importlib.import_module(module)
        except (ImportError, OSError, RuntimeError, AttributeError, ValueError) as error:
            logger.warning(
                "%s is installed but cannot be imported (%s), so wan-sp does without it; "
                "to use it, install a build that matches your PyTorch.",
                package,
                last_line(error),
            )
            broken_modules.add(package)
            with contextlib.suppress(ImportError):  # Whoever needs diffusers reports that.
                setattr(importlib.import_module("diffusers.utils.import_utils"), flag, False)


def optional_culprit(error: BaseException | None) -> str | None:
    """Return the optional library whose own code raised `error` or one of its causes, if there is one."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _OPTIONAL:
                return package
        error = error.__cause__
    return None


def last_line(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2]
