"""Keep `torch.compile` out of code that talks to other processes, which it cannot trace."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

VAE_WARNING = "torch.compile has no effect on a VAE that wan-sp runs; leave it out."


def uncompiled(warning: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function run eagerly when compiled code calls it, and give this warning then."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        eager = torch.compiler.disable(function)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if torch.compiler.is_compiling():
                _warn(warning)
            return eager(*args, **kwargs)

        return call

    return decorate


@torch.compiler.disable
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
