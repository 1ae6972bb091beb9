"""The meta tensor that stands for a weight while it is not on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.torch_internals import NO_TORCH_FUNCTION, TO_COPY, make_wrapper_tensor, tree_leaves

_META = torch.device("meta")
_aten = torch.ops.aten
_COPIES = (_aten.detach.default, _aten.alias.default, _aten.clone.default, TO_COPY)
_IN_A_SCRIPT = (
    "This weight is sharded or in its file, and cannot be read or changed in place; read it from "
    "state_dict(), or change a transformer that you loaded yourself, and then pass it in."
)


class AbsentWeight(Tensor):
    """It can be cast and copied, and refuses all else. A plain meta tensor would swallow an edit."""

    why: str
    """The message of its refusals."""

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, why: str = _IN_A_SCRIPT) -> "AbsentWeight":
        self = make_wrapper_tensor(cls, shape, dtype, _META)
        self.why = why
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AbsentWeight({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> "AbsentWeight":
        options = kwargs or {}
        if func.overloadpacket is _aten.to:  # Under inference mode it arrives whole.
            return func.decompose(*args, **options)
        if func not in _COPIES or options.get("device", _META) != _META:
            raise UnsupportedError(next(x.why for x in tree_leaves((args, options)) if isinstance(x, cls)))
        return cls(args[0].shape, options.get("dtype") or args[0].dtype, args[0].why)
