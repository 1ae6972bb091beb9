"""The attention override of ComfyUI's sparse-attention node."""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]

_KERNEL = "sol_attn"
_EARLIER_OVERRIDE = "previous"
"""The variable of its closure that holds the override which it has replaced, and uses for dense calls."""


@dataclass(eq=False)
class SparseOverride:
    """An override that calls either comfy-kitchen's sparse operator or the dense attention beneath it.

    Both take split tokens. So it needs no probe, and is called once, as on one device, whatever it keeps.
    """

    whole: Function
    alone: Function
    """The same, but its dense calls go straight to the function that it is given."""
    beneath: Function | None
    """The override to which `whole` hands those."""

    @classmethod
    def of(cls, override: Any) -> "SparseOverride | None":
        if type(override) is not types.FunctionType:
            return None
        code = override.__code__
        cells = dict(zip(code.co_freevars, override.__closure__ or (), strict=True))
        if _KERNEL not in code.co_names or _EARLIER_OVERRIDE not in cells:
            return None
        closure = tuple((cells | {_EARLIER_OVERRIDE: types.CellType(None)}).values())
        alone = types.FunctionType(code, override.__globals__, None, override.__defaults__, closure)
        alone.__kwdefaults__ = override.__kwdefaults__
        return cls(override, alone, cells[_EARLIER_OVERRIDE].cell_contents)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.whole(*args, **kwargs)
