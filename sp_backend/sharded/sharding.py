"""Which rank owns each index along the split axis of a tensor."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wan_sp.sp_backend.collectives import all_gather
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.partition import Speeds, split
from wan_sp.sp_backend.torch_internals import without_dispatch_modes


class Permutation(NamedTuple):
    """Indices between the tokens' true order and rank order, in which the shares lie end to end."""

    to_true_order: Tensor
    to_rank_order: Tensor


@dataclass(frozen=True, eq=False)
class Sharding:
    """The owner of each token. A rank stores its own tokens in their true order."""

    group: Group
    frame_size: int
    """The tokens in a frame."""
    owners: bytes
    """A rank for each token. Bytes are quick to compare, to join and to hash."""
    origin: "Sharding | None" = None
    """For a split by head, the split by token to which attention's output is to return."""

    @classmethod
    def by_frame(cls, length: int, frame_size: int, group: Group) -> "Sharding":
        """Give a rank the same share of every frame, so that reshaping by frame needs no exchange."""
        return cls(group, frame_size, _owners_by_frame(length, frame_size, group.speeds))

    def __len__(self) -> int:
        return len(self.owners)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Sharding)
            and self.owners == other.owners
            and self.group.ranks == other.group.ranks
        )

    def __hash__(self) -> int:
        return hash(self.owners)

    def with_length(self, length: int) -> "Sharding":
        return Sharding.by_frame(length, self.frame_size, self.group)

    def with_owners(self, owners: bytes) -> "Sharding":
        return Sharding(self.group, self.frame_size, owners, self.origin)

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """How many tokens each rank owns."""
        return _counts(self.owners, self.group.size)

    def rows(self, device: torch.device) -> Tensor:
        """The indices of this rank's tokens."""
        start = sum(self.counts[: self.group.rank])
        return self.permutation(device).to_rank_order[start : start + self.counts[self.group.rank]]

    def permutation(self, device: torch.device) -> Permutation:
        return _permutation(self.owners, device)

    def cut(self, whole: Tensor, axis: int) -> Tensor:
        """Copy this rank's share out of a plain tensor."""
        return whole.index_select(axis, self.rows(whole.device))

    def all_gather(self, share: Tensor, axis: int) -> Tensor:
        """Join all the ranks' shares in true order, on the device of `share`. A collective."""
        device = self.group.device
        in_rank_order = all_gather(share.to(device), self.counts, axis, self.group)
        return in_rank_order.index_select(axis, self.permutation(device).to_true_order).to(share.device)


@lru_cache(maxsize=256)
def _owners_by_frame(length: int, frame_size: int, speeds: Speeds) -> bytes:
    def owners(count: int) -> bytes:
        return b"".join(bytes([rank]) * len(share) for rank, share in enumerate(split(range(count), speeds)))

    frames, rest = divmod(length, frame_size)
    return owners(frame_size) * frames + owners(rest)


@lru_cache(maxsize=1024)
def _counts(owners: bytes, ranks: int) -> tuple[int, ...]:
    return tuple(owners.count(rank) for rank in range(ranks))


@lru_cache(maxsize=64)
def _permutation(owners: bytes, device: torch.device) -> Permutation:
    """Cached, since a copy to a GPU makes the host wait for it."""
    by_rank = np.argsort(np.frombuffer(owners, np.uint8), kind="stable")
    with without_dispatch_modes(), torch.inference_mode(False):
        return Permutation(*(torch.from_numpy(x).to(device) for x in (np.argsort(by_rank), by_rank)))
