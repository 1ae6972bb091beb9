"""Where a model's weights are read from in host memory, and how they are merged when they arrive."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from wan_sp.weights.layout import Weight
from wan_sp.weights.parts import Block, Merge, ParamRef, Parts, parts_of

Arrived = Sequence[tuple[ParamRef, Tensor]]
"""Weights on the device, each with its place in the model."""


class MergeSchedule(NamedTuple):
    """The keys of the weights that need a merge. The others are bound as they arrive."""

    early: Collection[str] = ()
    """Merged when they come from the file, and then kept, sharded or copied as they are."""
    late: Collection[str] = ()
    """Kept as the file has them, and merged for each forward of their block."""
    costly: Collection[str] = ()
    """The early ones whose merge is worth a copy in host memory, if they are streamed."""


class StoredWeight(NamedTuple):
    """A weight in the form in which it travels."""

    ref: ParamRef
    parts: Parts
    is_merged: bool


class Sources:
    """The weights of a model's blocks in host memory: as the file has them, or as copies that are merged."""

    def __init__(self, blocks: Sequence[Block], merge: Merge) -> None:
        self.blocks, self.merge = blocks, merge
        self.schedule = MergeSchedule()
        self.copies: dict[str, Parts] = {}

    def stored(self, refs: Iterable[ParamRef]) -> list[StoredWeight]:
        return [StoredWeight(x, self.copies.get(x.key) or x.parts, x.key in self.copies) for x in refs]

    def assemble(self, stored: Sequence[StoredWeight], tensors: Iterable[Tensor]) -> Arrived:
        """Build weights from their tensors on the device, and make their early merges there."""
        given, weights = iter(tensors), []
        for ref, parts, is_merged in stored:
            weight = parts.assembler(given)
            is_due = ref.key in self.schedule.early and not is_merged
            weights.append((ref, _moved_into(weight, self.merge(ref, weight)) if is_due else weight))
        return weights


def tensors_in(stored: Iterable[StoredWeight]) -> list[Weight]:
    return [x for each in stored for x in each.parts.tensors]


def _moved_into(old: Tensor, new: Tensor) -> Tensor:
    """Return `new` in the memory of `old`, if it fits. What a forward allocates would fragment the rest."""
    targets, parts = [x.source for x in parts_of(old).tensors], parts_of(new)
    if [(x.shape, x.dtype) for x in targets] != [(x.source.shape, x.dtype) for x in parts.tensors]:
        return new
    for target, (source, _) in zip(targets, parts.tensors, strict=True):
        if target.data_ptr() != source.data_ptr():
            target.copy_(source)
    return parts.join(targets)
