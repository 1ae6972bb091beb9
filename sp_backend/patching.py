"""Patch an object, or the call of a module, for the length of a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn

from wan_sp.sp_backend.torch_internals import CALL_SLOT, buffer_dict, call_of


@contextmanager
def patch_attr(owner: object, name: str, value: object, *, keep_replacement: bool = False) -> Iterator[None]:
    """Give `owner` this attribute for the length of a `with` block, bypassing its `__setattr__`.

    Args:
        keep_replacement: If other code sets the attribute within the block, leave its value in place.
    """
    buffers = buffer_dict(owner) if isinstance(owner, nn.Module) else {}
    attributes = buffers if name in buffers else vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if not keep_replacement or attributes.get(name) is value:
            attributes.pop(name, None)
            attributes.update(before)


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Route calls of `module` through `wrapper(call, ...)`, outside all of its hooks.

    Unlike a hook, the wrapper can skip the forward. A `Module.compile` within the block outlasts it.
    """
    return patch_attr(module, CALL_SLOT, partial(wrapper, call_of(module)), keep_replacement=True)
