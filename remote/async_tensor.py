"""A tensor that other ranks are still computing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.torch_internals import make_wrapper_tensor, tree_map_only

_KNOWN_EARLY = {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")}


class PendingTensor(Tensor):
    """A result in flight. It knows its shape, dtype and device, and any other use waits for the value.

    A stock pipeline issues the guided and the unguided pass before it looks at either, so the
    second is on its way while the first runs.
    """

    _fetch: Callable[[], Tensor]
    _value: Tensor | None

    def __new__(
        cls, fetch: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Any:
        self = make_wrapper_tensor(cls, shape, dtype, device)
        self._fetch, self._value = fetch, None
        return self

    def resolve(self) -> Tensor:
        if self._value is None:
            self._value = self._fetch().to(self.device, self.dtype)
        return self._value

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _KNOWN_EARLY:
            return super().__torch_function__(func, types, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.resolve, (args, kwargs or {}))
        return func(*args, **kwargs)
