"""Decide when to use CFG parallel: the guided and the unguided pass at once, each on half of the ranks.

Each half is a CFG group. It exchanges less than all the ranks would, and a group of one exchanges nothing.
But each of its ranks holds twice the tokens.
"""

from collections.abc import Callable, Hashable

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
        self._answers: dict[Hashable, bool] = {}

    def allows(self, fits: Callable[[], bool], key: Hashable) -> bool:
        """Whether to run the two passes at once.

        Args:
            fits: Whether a CFG group can run a pass, and has the memory. It is called once for each `key`.
            key: Tells apart models, and inputs that need different amounts of memory.
        """
        if not self.is_possible or self.is_forced:
            return self.is_possible
        if key not in self._answers:
            self._answers[key] = self._agree(fits())
        return self._answers[key]
