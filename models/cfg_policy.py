"""Decide when to use CFG parallel: the guided and the unguided pass at once, each on half of the ranks.

Each half is a CFG group. It exchanges less than all the ranks would, and a group of one exchanges nothing.
But each of its ranks holds twice the tokens.
"""

from collections.abc import Callable, Hashable
from typing import Protocol

from torch import nn

from wan_sp.models.patching import has_user_hooks
from wan_sp.models.transformer.step_caches import ACROSS_PASSES, caches_on
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.partition import Speeds

_BALANCE = 0.9
"""The least ratio of the slower CFG group's speed to the faster's for which "auto" uses them.

A step lasts as long as the slower group, which below this costs more than the smaller exchange saves.
"""


class CfgPolicy:
    """Decides whether a guided step runs CFG-parallel. Pipelines, ComfyUI nodes and the benchmark all ask it.

    It keeps its answers, so make one for each video.

    Args:
        cfg_parallel: The user's option: True, False or "auto".
        speeds: The relative speed of each rank.
        agree: Turns this process's answer into that of all the ranks, where each decides for itself.
    """

    def __init__(
        self, cfg_parallel: bool | str, speeds: Speeds, agree: Callable[[bool], bool] = bool
    ) -> None:
        middle, is_odd = divmod(len(speeds), 2)
        slower, faster = sorted((sum(speeds[:middle]), sum(speeds[middle:])))
        is_balanced = slower >= _BALANCE * faster
        self.is_forced = cfg_parallel is True
        self.is_possible = not is_odd and (self.is_forced or (cfg_parallel == "auto" and is_balanced))
        """Whether the option and the ranks allow it, whatever the model and the video."""
        self._agree = agree
        self._answers: dict[tuple[nn.Module | None, Hashable], bool] = {}

    def allows(self, model: nn.Module | None, fits: Callable[[], bool], key: Hashable = None) -> bool:
        """Whether to run the two passes of `model` at once.

        Under "auto", a script's own hooks prevent it, since they may count on seeing both passes.

        Args:
            model: None if the caller has seen to hooks itself.
            fits: Whether a CFG group has the memory. It is called at most once for each model and `key`.
            key: Tells apart inputs that need different amounts of memory.
        """
        if not self.is_possible or self.is_forced:
            return self.is_possible
        if (model, key) not in self._answers:
            self._answers[model, key] = self._agree(
                not (model is not None and has_user_hooks(model)) and fits()
            )
        return self._answers[model, key]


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
        is_cfg_parallel = is_guided and self._policy.allows(model, fits)
        if caches:  # What a cache holds of a pass stays on the ranks that ran it.
            return self._cached.setdefault(model, is_cfg_parallel)
        self._cached.pop(model, None)
        return is_cfg_parallel
