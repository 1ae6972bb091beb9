"""The ranks' vote on the properties of their kernels that decide what self-attention sends.

Those depend on each rank's GPU and libraries. Ranks that went by their own would post different
collectives, and hang.
"""

from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from wan_sp.sp_backend.group import Group


class Kernels(NamedTuple):
    """The properties of one self-attention's kernels. The vote keeps those that hold on every rank."""

    is_8_bit: bool = False
    """Whether attention is computed in 8 bits."""
    attends_in_pieces: bool = False
    """Whether attention can begin before all the keys are there."""
    rounds_input: bool = False
    """Whether the layers that get the other ranks' tokens round their input to 8 bits."""
    is_probed: bool = False
    """Whether attention to whole keys is first tried on one head, as that of a ComfyUI node is."""


class Vote:
    """One forward's vote. It covers all the layers in one collective, when the first of them asks."""

    def __init__(self, layers: Iterable[Hashable]) -> None:
        """`layers` are the model's self-attentions, in the same order on every rank."""
        self._layers = list(layers)
        self._agreed: dict[Hashable, Kernels] | None = None

    def result(self, layer: Hashable, group: Group, own: Callable[[Any], Kernels]) -> Kernels:
        """Return what holds for `layer` on all ranks. `own` describes any layer on this rank."""
        if self._agreed is None:
            flags = iter(group.all(*(flag for x in self._layers for flag in own(x))))
            self._agreed = {x: Kernels(*islice(flags, len(Kernels._fields))) for x in self._layers}
        return self._agreed.get(layer, Kernels())
