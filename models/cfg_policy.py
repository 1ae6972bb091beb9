"""When the guided and the unguided pass of a step run at once, each on half of the ranks.

A half has half as many peers to talk to, and one rank has none. But it holds twice the tokens.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from wan_sp.models.transformer.step_caches import ACROSS_PASSES, caches_on
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.partition import Speeds

_BALANCE = 0.9
"""A step lasts as long as the slower half. Below this share of the faster one, that costs more than
the smaller exchange is likely to save."""


def may_halve(cfg_parallel: bool | str, speeds: Speeds) -> bool:
    """As far as the ranks alone can tell."""
    middle, is_odd = divmod(len(speeds), 2)
    slower, faster = sorted((sum(speeds[:middle]), sum(speeds[middle:])))
    return not is_odd and (cfg_parallel is True or (cfg_parallel == "auto" and slower >= _BALANCE * faster))


class Turns:
    """Deals the forwards of one call of a pipeline to the halves. A callback may end guidance at any step."""

    def __init__(self, pipe: Any, cfg_parallel: bool | str) -> None:
        self._pipe = pipe
        self._is_forced = cfg_parallel is True
        self._step: object = None
        self._forwards = 0  # Of this step.
        self._is_halved = False
        self._helps: dict[nn.Module, bool] = {}
        self._cached: dict[nn.Module, bool] = {}

    def half(self, model: nn.Module, helps: Callable[[], bool]) -> int | None:
        """Which half runs the next forward, or None for all the ranks. `helps` is asked once for a model."""
        if self._pipe.current_timestep is not self._step:
            self._step, self._forwards = self._pipe.current_timestep, 0
            self._is_halved = self._decide(model, helps)
        self._forwards += 1
        return (self._forwards - 1) % 2 if self._is_halved else None

    def _decide(self, model: nn.Module, helps: Callable[[], bool]) -> bool:
        caches, is_guided = caches_on(model), self._pipe.do_classifier_free_guidance
        if caches & ACROSS_PASSES:
            if self._is_forced and is_guided:
                raise UnsupportedError(
                    f"{min(caches & ACROSS_PASSES)} hands one guidance pass what the other computed, so they "
                    "cannot run at once; set cfg_parallel='auto', or use another cache."
                )
            return False
        if is_guided and model not in self._helps:
            self._helps[model] = self._is_forced or helps()
        is_halved = is_guided and self._helps[model]
        if caches:  # What a cache holds of a pass stays on the ranks that ran it.
            return self._cached.setdefault(model, is_halved)
        self._cached.pop(model, None)
        return is_halved
