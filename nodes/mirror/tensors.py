"""Tensors by handle. Each is sent once, and a large one that a worker makes or writes stays there."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wan_sp.sp_backend.errors import WorkerError
from wan_sp.sp_backend.sharded.tensor import ShardedTensor
from wan_sp.sp_backend.torch_internals import (
    call_as_plain_tensors,
    is_storage_shared,
    lazy_clone,
    tree_leaves,
)
from wan_sp.weights.edits import bytes_of, differing, digest

SMALL_BYTES = 2**18
"""Up to this size a tensor returns with the reply, since fetching it later would cost more."""
_MESSAGE_BYTES = 2**26
_KNOWN = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "is_cuda", "requires_grad"}


class TensorPayload(NamedTuple):
    """A tensor on its way, which arrives in host memory."""

    values: Tensor
    is_on_device: bool
    is_parameter: bool

    @classmethod
    def of(cls, x: Tensor, is_on_device: bool) -> "TensorPayload":
        return cls(x, is_on_device, isinstance(x, nn.Parameter))

    def opened(self, device: torch.device) -> Tensor:
        x = self.values.to(device) if self.is_on_device else self.values
        return nn.Parameter(x, requires_grad=False) if self.is_parameter else x


class RemoteTensor(Tensor):
    """A tensor of the caller's whose values are in the workers. Using it makes it a plain tensor again."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if (func.__self__ if func.__name__ == "__get__" else func).__name__ in _KNOWN:
            return call_as_plain_tensors(func, *args, **(kwargs or {}))
        for x in tree_leaves((args, kwargs)):
            if type(x) is RemoteTensor:
                bring_back(x)
        return func(*args, **(kwargs or {}))


def bring_back(x: Tensor) -> None:
    fetch, is_new = vars(x)["away"]
    values = fetch()
    x.__class__ = Tensor
    del vars(x)["away"]
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        (x.set_ if is_new else x.copy_)(values.to(x.device))


@dataclass
class _Entry:
    key: int
    tensor: "weakref.ref[Tensor]"
    form: object = None
    """Its shape, dtype and device when it was sent, or None if the workers do not have its values."""
    digest: Tensor | None = None


class TensorRegistry:
    """The caller's record of the tensors that its workers hold.

    Args:
        fetch: Gets one's values from the workers. With none, the tensors are taken never to change.
    """

    def __init__(self, fetch: Callable[[int], Tensor] | None = None) -> None:
        self._fetch = fetch
        self._entries: dict[int, _Entry] = {}  # By id.
        self._keys = itertools.count()
        self._dropped: list[int] = []

    def key_of(self, x: Tensor) -> int | None:
        """Return a tensor's handle, or None if its values were lost with earlier workers."""
        if id(x) not in self._entries:
            if type(x) is RemoteTensor:
                return None
            self._add(x, next(self._keys))
        return self._entries[id(x)].key

    def updates(
        self, used: Sequence[Tensor], is_on_device: Callable[[torch.device], bool]
    ) -> Iterator[tuple[dict[int, TensorPayload], list[int]]]:
        """Yield messages that give the workers what they lack of these, each with the keys to drop."""
        here = {self._entries[id(x)].key: x for x in used if type(x) is not RemoteTensor}
        entries = {key: self._entries[id(x)] for key, x in here.items()}
        # Weights are large, and nothing changes them within one registry's life.
        digests = {key: digest(x) for key, x in here.items() if self._fetch and type(x) is Tensor}
        changed = differing({key: entries[key].digest for key in digests}, digests)
        payloads, size = dict[int, TensorPayload](), 0
        for key, x in here.items():
            if key in changed or entries[key].form != _form(x):
                payloads[key], size = TensorPayload.of(x, is_on_device(x.device)), size + x.nbytes
            if size >= _MESSAGE_BYTES or (key == next(reversed(here)) and payloads):
                yield payloads, self._take_dropped()
                for sent in payloads:
                    entries[sent].form, entries[sent].digest = _form(here[sent]), digests.get(sent)
                payloads, size = {}, 0
        if self._dropped:
            yield {}, self._take_dropped()

    def left_in_workers(
        self, key: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Return the caller's tensor for one that the workers have made. It takes no memory until used."""
        x = torch.empty((), dtype=dtype, device=device).expand(tuple(shape)).detach()
        self._add(x, key)
        self._leave(x, is_new=True)
        return x

    def was_written(self, x: Tensor) -> None:
        """Note that the workers have changed a tensor. If it has views, they must see that at once."""
        if type(x) is not RemoteTensor:
            has_views = is_storage_shared(x)
            self._leave(x, is_new=False)
            if has_views:
                bring_back(x)

    def bring_all_back(self) -> None:
        for x in [entry.tensor() for entry in self._entries.values()]:
            if type(x) is RemoteTensor:
                bring_back(x)

    def abandon(self) -> None:
        """Make the tensors that are still in the workers raise when they are used."""
        self._fetch = _lost

    def _add(self, x: Tensor, key: int) -> None:
        entries, dropped, identity = self._entries, self._dropped, id(x)
        entries[identity] = _Entry(key, weakref.ref(x, lambda _: dropped.append(entries.pop(identity).key)))

    def _leave(self, x: Tensor, is_new: bool) -> None:
        entry = self._entries[id(x)]
        entry.form = entry.digest = None
        vars(x)["away"] = (lambda: (self._fetch or _lost)(entry.key)), is_new
        x.__class__ = RemoteTensor

    def _take_dropped(self) -> list[int]:
        return [self._dropped.pop() for _ in range(len(self._dropped))]


def _form(x: Tensor) -> object:
    return x.shape, x.dtype, x.device


def _lost(key: int) -> Tensor:
    raise WorkerError("A patch's state was lost with the workers that held it; run its node again.")


class TensorStore(dict[int, Tensor]):
    """The tensors that a worker holds for its caller."""

    def __init__(self) -> None:
        super().__init__()
        self.own: set[int] = set()
        """The keys of those whose values only the workers have."""
        self._own_keys = itertools.count(-1, -1)  # Every rank keeps the same ones in the same order.
        self._undoing = ExitStack()

    def update_from(
        self, payloads: Mapping[int, TensorPayload], dropped: Sequence[int], device: torch.device
    ) -> None:
        for key in (*dropped, *payloads):
            self.pop(key, None)
            self.own.discard(key)
        self.update({key: payload.opened(device) for key, payload in payloads.items()})

    def keep(self, x: Tensor) -> int:
        key = next(self._own_keys)
        self[key] = x
        self.own.add(key)
        return key

    def back_up(self, keys: Iterable[int]) -> None:
        """Keep for `roll_back` the values of those of these tensors that only the workers have.

        A backup takes memory only once its tensor is written to, and until the next call.
        """
        for x in (self[key] for key in keys if key in self.own):
            if type(x) is ShardedTensor:  # A write may gather it for good.
                self._undoing.callback(vars(x.memory).update, dict(vars(x.memory)))
            values = x.memory.values if type(x) is ShardedTensor else x
            self._undoing.callback(_restore, values, lazy_clone(values))

    def roll_back(self) -> None:
        """Undo the last call's writes to them, since the caller has not taken its result."""
        self._undoing.close()

    def commit(self) -> None:
        self._undoing = ExitStack()


def _restore(x: Tensor, before: Tensor) -> None:
    if not torch.equal(bytes_of(x), bytes_of(before)):  # One that is expanded cannot be written to.
        x.copy_(before)
