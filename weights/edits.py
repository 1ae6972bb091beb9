"""Detect writes to tensors by their bytes, without waiting for the device.

Version counters cannot: inference tensors have none, and a write through `.data` or numpy passes them by.
`digest` reads every byte. `WriteProbe` reads a few, for weights that are checked in every forward.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TypeVar

import torch
from torch import Tensor

from wan_sp.weights.parts import ParamRef, parts_of

Key = TypeVar("Key")

_DIGEST_COLUMNS = 1023
"""Odd, or a change to the top bits of every value, such as negation, would overflow out of a row's sum."""
_PROBED_BYTES = 256


def bytes_of(x: Tensor) -> Tensor:
    flat = x.detach().reshape(-1).contiguous()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element is contiguous at any stride.


def digest(x: Tensor) -> Tensor:
    """Return sums that change when a tensor's bytes do. They take about a thousandth of its memory."""
    data = bytes_of(x)
    size = len(data) // (4 * _DIGEST_COLUMNS) * 4 * _DIGEST_COLUMNS
    if not size:
        return data.clone()
    data = data.clone() if data.storage_offset() % 4 else data
    words = data[:size].view(torch.int32).view(-1, _DIGEST_COLUMNS)
    sums = (words.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1))
    return torch.cat([*sums, data[size:]])


def short_digest(x: Tensor) -> Tensor:
    """Return `digest` folded into one number, to be kept for each weight of a model."""
    sums = digest(x)
    words = torch.nn.functional.pad(sums, (0, -len(sums) % 4)).view(torch.int32)
    return (words * torch.arange(1, len(words) + 1, device=x.device)).sum()


def differing(old: Mapping[Key, Tensor | None], new: Mapping[Key, Tensor]) -> set[Key]:
    """Return the keys whose digests differ. It waits for each GPU once."""
    keys, flags = set(), dict[torch.device, dict[Key, Tensor]]()
    for key, now in new.items():
        before = old.get(key)
        if before is None or (before.shape, before.device) != (now.shape, now.device):
            keys.add(key)
        else:
            flags.setdefault(now.device, {})[key] = before.ne(now).any()
    for by_key in flags.values():
        keys.update(compress(by_key, torch.stack(list(by_key.values())).tolist()))
    return keys


class WriteProbe:
    """Tells whether weights have been replaced or written to since it was made, by some bytes of each."""

    def __init__(self, refs: Sequence[ParamRef]) -> None:
        self._bound = [(ref, ref.bound) for ref in refs]
        parts = (x.source for _, bound in self._bound for x in parts_of(bound).tensors)
        flats = (x.reshape(-1).view(torch.uint8) for x in parts)  # Fewer operators than `bytes_of`.
        # An odd step meets each of the bytes that make up a value.
        self._views = [x[:: len(x) // _PROBED_BYTES | 1] for x in flats]
        self._addresses = self._find_addresses()
        self._before = torch.cat(self._views)

    def _find_addresses(self) -> list[int]:
        return [x.data_ptr() for _, x in self._bound]

    def check(self) -> Tensor | bool:
        """Return whether one has changed."""
        if any(ref.bound is not x for ref, x in self._bound) or self._find_addresses() != self._addresses:
            return True
        return torch.cat(self._views).ne(self._before).any()
