"""Have a block's hooks run around its other public methods too, as they do around its forward.

Animate 2 calls `forward_pose` and `forward_gen` on its blocks. Hooks bring a block's weights, split its
tokens and look for Cancel.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.torch_internals import CALL_SLOT, call_of


def hook_other_methods(block: nn.Module) -> None:
    methods = inspect.getmembers(type(block), inspect.isfunction)
    names = [name for name, _ in methods if not (name.startswith("_") or hasattr(nn.Module, name))]
    if not names:
        return
    is_inside = False  # A method that the block itself calls is inside the hooks already.

    def around(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        is_inside = True
        try:
            return call(*args, **kwargs)
        finally:
            is_inside = False

    def hooked(name: str, *args: Any, **kwargs: Any) -> Any:
        method = partial(getattr(type(block), name), block)
        if is_inside:
            return method(*args, **kwargs)
        with patch_attr(block, "forward", method):
            return block(*args, **kwargs)

    vars(block)[CALL_SLOT] = partial(around, call_of(block))
    vars(block).update({name: partial(hooked, name) for name in names})
