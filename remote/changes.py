"""Detect changes in the caller that were meant for a model in the workers, and could never reach it."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.torch_internals import call_as_plain_tensors

REMEDY = "start the script with `wan-sp run` to hold real models, or use sp_degree=1"

_LIBRARIES = ("diffusers.", "accelerate.", "torch.", "wan_sp.")
_METADATA = {"device", "dtype", "is_cuda", "is_cpu", "is_meta", "requires_grad", "is_floating_point"}


class InputsLike(nn.Parameter):
    """A proxy's first parameter. Scripts read it to learn where, and in which dtype, to keep the inputs."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        is_property = func.__name__ == "__get__"
        if (func.__self__ if is_property else func).__name__ not in _METADATA:
            raise UnsupportedError(
                f"A model in worker processes shows only the device and dtype of its parameters(); {REMEDY}."
            )
        return call_as_plain_tensors(func, *args, **(kwargs or {}))


def is_called_by_library() -> bool:
    """Whether the caller's caller is in diffusers, accelerate or torch, rather than in a script."""
    frame = inspect.currentframe()
    assert frame and frame.f_back and frame.f_back.f_back  # noqa: PT018 - it is for mypy
    return _home(frame.f_back.f_back.f_globals).startswith(_LIBRARIES)


def check_unpatched(model_cls: type) -> None:
    """Refuse if a script has replaced a function in the file of `model_cls`: workers import their own."""
    module = sys.modules[model_cls.__module__]
    for name, function in _functions_in(module):
        if not _home(function.__globals__).startswith(_LIBRARIES):
            raise UnsupportedError(
                f"{name} of diffusers was replaced in this process, which worker processes cannot follow; "
                f"{REMEDY}."
            )


def _functions_in(module: ModuleType) -> Iterator[tuple[str, Callable[..., Any]]]:
    for name, x in vars(module).items():
        if isinstance(x, FunctionType):
            yield name, x
        elif isinstance(x, type) and x.__module__ == module.__name__:
            yield from ((f"{name}.{key}", y) for key, y in vars(x).items() if isinstance(y, FunctionType))


def _home(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__"))
