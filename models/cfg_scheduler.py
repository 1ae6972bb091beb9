"""Assign the forwards of a diffusers pipeline to the CFG groups."""

from collections.abc import Callable
from typing import Protocol

from torch import nn

from wan_sp.models.patching import has_user_hooks
from wan_sp.models.transformer.step_caches import ACROSS_PASSES, caches_on
from wan_sp.sp_backend.cfg_policy import CfgPolicy
from wan_sp.sp_backend.errors import UnsupportedError


class SamplingLoop(Protocol):
    """The part of a diffusers pipeline that tells which step is running, and whether it is guided."""

    @property
    def current_timestep(self) -> object: ...

    @property
    def do_classifier_free_guidance(self) -> bool: ...


class CfgScheduler:
    """Assigns the forwards of one pipeline call to the CFG groups.

    A callback may end guidance at any step.
    """

    def __init__(self, pipe: SamplingLoop, policy: CfgPolicy) -> None:
        self._pipe = pipe
        self._policy = policy
        self._step: object = None
        self._forwards = 0  # Of this step.
        self._is_cfg_parallel = False
        self._cached: dict[nn.Module, bool] = {}

    def next_cfg_rank(self, model: nn.Module, fits: Callable[[], bool]) -> int | None:
        """Return the CFG group that runs the next forward, or None for all ranks. See `CfgPolicy.allows`."""
        if self._pipe.current_timestep is not self._step:
            self._step, self._forwards = self._pipe.current_timestep, 0
            self._is_cfg_parallel = self._decide(model, fits)
        self._forwards += 1
        return (self._forwards - 1) % 2 if self._is_cfg_parallel else None

    def _decide(self, model: nn.Module, fits: Callable[[], bool]) -> bool:
        caches, is_guided = caches_on(model), self._pipe.do_classifier_free_guidance
        if caches & ACROSS_PASSES:
            if self._policy.is_forced and is_guided:
                raise UnsupportedError(
                    f"{min(caches & ACROSS_PASSES)} hands one guidance pass what the other computed, so they "
                    "cannot run at once; set cfg_parallel='auto', or use another cache."
                )
            return False
        # A script's own hooks may count on seeing both passes.
        is_cfg_parallel = is_guided and self._policy.allows(
            lambda: not has_user_hooks(model) and fits(), model
        )
        if caches:  # What a cache holds of a pass stays on the ranks that ran it.
            return self._cached.setdefault(model, is_cfg_parallel)
        self._cached.pop(model, None)
        return is_cfg_parallel
