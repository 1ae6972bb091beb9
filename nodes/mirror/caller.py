"""The caller's side of a call: pack what it needs, and apply what comes back."""

import importlib
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from wan_sp.nodes.mirror.aliases import may_overlap
from wan_sp.nodes.mirror.callee import DEVICE, KEPT, OBJECT, SHARED, TENSOR, UNSENT, VALUES, Reply
from wan_sp.nodes.mirror.pickling import Copier, Reader, is_plain_tensor
from wan_sp.nodes.mirror.policy import Policy
from wan_sp.nodes.mirror.stand_ins import (
    AttributeQuestion,
    CacheQuestion,
    ImportQuestion,
    Question,
    suspects_in,
)
from wan_sp.nodes.mirror.tensors import RemoteTensor, TensorPayload, TensorRegistry
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError


class Outgoing:
    """A value that is packed for the workers.

    Args:
        shared: The objects that both sides have, such as a model's layers, by name.
        device: The caller's own. It and any GPU stand for each worker's device. With None, tensors
            arrive in host memory.
        unsent: Objects to leave out, by id, each with what to call it.
    """

    def __init__(
        self,
        value: object,
        policy: Policy,
        registry: TensorRegistry,
        device: torch.device | None,
        shared: Mapping[Hashable, Any] | None = None,
        unsent: Mapping[int, str] | None = None,
    ) -> None:
        self._policy, self._registry, self._device = policy, registry, device
        self._shared, self._unsent = shared or {}, unsent or {}
        self._names = {id(x): name for name, x in self._shared.items()}
        self._tensors: dict[int, Tensor] = {}
        self._left_out: dict[int, Any] = {}
        copier = Copier(policy, self._reference)
        try:
            body = copier.pack(value)
        except Exception as error:  # A plugin's objects may run any code as they are pickled.
            raise UnsupportedError(
                f"{suspects_in(copier.plugin_files)} holds what cannot be sent to the workers: {error!r}."
            ) from error
        self._originals, self._cached = copier.copied(), copier.cached_functions
        self.plugin_files = copier.plugin_files
        """Those of the plugins' modules of which something goes with it."""
        self.body = pickle.dumps((body, self._ids() if copier.functions.calls_id else {}))

    def _ids(self) -> dict[Hashable, int]:
        """Return the `id` of all that a worker will have, by its reference."""
        kinds = (OBJECT, self._originals), (SHARED, self._shared), (TENSOR, self._tensors)
        return {(kind, key): id(x) for kind, objects in kinds for key, x in objects.items()}

    def updates(self) -> Iterator[tuple[dict[int, TensorPayload], list[int]]]:
        """Yield the messages for `TensorStore.update_from` that must precede the body."""
        return self._registry.updates(list(self._tensors.values()), self._is_own)

    def read(self, reply: Reply) -> Any:
        """Apply a call's changes to the originals, and return its result."""
        self._check_unaliased(reply)
        changes, result = self._load(reply)
        for number, change in changes:
            change.apply(self._originals[number])
        for key, values in reply.written.items():
            if values is None:
                self._registry.was_written(self._tensors[key])
            else:
                with torch.inference_mode(self._tensors[key].is_inference()), torch.no_grad():
                    self._tensors[key].copy_(values)
        return result

    def answer(self, reply: Reply) -> list[Any]:
        """Deal with the question that ended a call. Return any answers to make it again with."""
        question: Question = self._load(reply)
        if isinstance(question, AttributeQuestion):
            self._policy.asked_for[id(question.owner)].add(question.name)
        elif isinstance(question, CacheQuestion):
            self._cached[question.function](*question.args, **question.kwargs)
            self._policy.cached_calls[question.function].append((question.args, question.kwargs))
        elif isinstance(question, ImportQuestion):
            try:
                module = importlib.__import__(question.module, fromlist=question.names)
                if absent := [name for name in question.names if not hasattr(module, name)]:
                    raise ImportError(f"cannot import name {absent[0]!r} from {question.module!r}")
            except ImportError as error:
                self._policy.import_errors[question.module] = ImportError(str(error))
        else:
            return [getattr(question.owner, question.name)(*question.args, **question.kwargs)]
        return []

    def _is_own(self, device: torch.device) -> bool:
        return self._device is not None and (device == self._device or device.type not in ("cpu", "meta"))

    def _reference(self, x: Any) -> Hashable | None:
        if id(x) in self._names:
            return SHARED, self._names[id(x)]
        if type(x) is torch.device:
            return (DEVICE,) if self._is_own(x) else None
        what = self._unsent.get(id(x))
        if what is None and (type(x) is RemoteTensor or is_plain_tensor(x)):
            key = None if x.device.type == "meta" else self._registry.key_of(x)
            if key is not None:
                self._tensors[key] = x
                return TENSOR, key
            what = "a tensor that has no values"
        if what is not None:
            self._left_out[id(x)] = x
            return UNSENT, id(x), what
        return None

    def _load(self, reply: Reply) -> Any:
        device = self._device or CPU

        def kept(key: int, shape: torch.Size, dtype: torch.dtype, is_on_device: bool) -> Tensor:
            return self._registry.left_in_workers(key, shape, dtype, device if is_on_device else CPU)

        finders: dict[str, Callable[..., Any]] = {
            OBJECT: self._originals.__getitem__,
            SHARED: self._shared.__getitem__,
            TENSOR: self._tensors.__getitem__,
            UNSENT: lambda identity, _: self._left_out[identity],
            DEVICE: lambda: device,
            VALUES: lambda index: reply.tensors[index].opened(device),
            KEPT: kept,
        }
        found: dict[Hashable, Any] = {}

        def find(key: tuple[Any, ...]) -> Any:
            if key not in found:
                found[key] = finders[key[0]](*key[1:])
            return found[key]

        try:
            return Reader(reply.body, find).load()
        except Exception as error:  # As when they are pickled.
            raise UnsupportedError(f"{reply.suspects} makes what cannot be sent back: {error!r}.") from error

    def _check_unaliased(self, reply: Reply) -> None:
        """Refuse a write that another of the call's tensors should have shown. Their copies share nothing."""
        here = {key: x for key, x in self._tensors.items() if type(x) is not RemoteTensor and x.numel()}
        for key in reply.written.keys() & here.keys():
            if any(other != key and may_overlap(here[key], x) for other, x in here.items()):
                raise UnsupportedError(
                    f"{reply.suspects} writes to a tensor of which it also keeps a view, which the workers "
                    "cannot follow."
                )
