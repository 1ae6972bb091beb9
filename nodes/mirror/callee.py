"""A worker's side of a call: unpack it, and afterwards find what it has changed."""

import gc
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wan_sp.nodes.mirror import triton_kernels
from wan_sp.nodes.mirror.aliases import has_a_view, place_of
from wan_sp.nodes.mirror.pickling import Copier, Reader, is_plain_tensor
from wan_sp.nodes.mirror.policy import Policy
from wan_sp.nodes.mirror.stand_ins import IMPORTS, SELF, Question, StandIn, Unsent, suspects_in
from wan_sp.nodes.mirror.state import Snapshot
from wan_sp.nodes.mirror.tensors import SMALL_BYTES, TensorPayload, TensorStore
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.sharded.tensor import ShardedTensor, gathered
from wan_sp.sp_backend.torch_internals import tree_leaves
from wan_sp.weights.edits import differing, digest

# The first entry of a reference says what kind of thing it names.
SHARED, TENSOR, DEVICE, UNSENT = "shared", "tensor", "device", "unsent"
OBJECT, VALUES, KEPT = "object", "values", "kept"  # Only in replies.


class Reply(NamedTuple):
    body: bytes
    """A call's changes and its result, or else its question."""
    tensors: list[TensorPayload]
    """The new tensors whose values come with it."""
    written: dict[int, Tensor | None]
    """The caller's tensors that were written to, each with its values if it is small."""
    suspects: str
    is_question: bool = False


class Incoming:
    """A value from the caller, as this worker's own objects."""

    def __init__(
        self,
        body: bytes,
        store: TensorStore,
        device: torch.device,
        shared: Mapping[Hashable, Any] | None = None,
    ) -> None:
        self._store, self.device, self._shared = store, device, shared or {}
        self._found: dict[Hashable, Any] = {}
        body, self._callers_ids = pickle.loads(body)
        reader = Reader(body, self._find)
        self.value = reader.load()
        self._copies = reader.copies()
        self._digests: dict[int, Tensor] = {}

    @property
    def ids(self) -> dict[int, int]:
        """For the `id` of each object here, that of its original, if a function that came may ask."""
        kinds: dict[str, Mapping[Any, Any]] = {
            OBJECT: self._copies,
            SHARED: self._shared,
            TENSOR: self._store,
        }
        known = self._callers_ids.items()
        return {id(kinds[kind][key]): x for (kind, key), x in known if key in kinds[kind]}

    @property
    def libraries(self) -> set[str]:
        """The names of the modules that came by name."""
        return {x.__name__ for x in self._copies.values() if type(x) is types.ModuleType}

    @property
    def layers(self) -> list[nn.Module]:
        """The layers that came by value."""
        return [x for x in self._copies.values() if issubclass(type(x), nn.Module)]  # No stand-in.

    @property
    def modules(self) -> list[StandIn]:
        """The plugins' modules, with those of their globals that came."""
        return [x for x in self._copies.values() if isinstance(x, StandIn) and IMPORTS in vars(x)]

    @property
    def suspects(self) -> str:
        """Whom to name when it is not known which function is at fault."""
        return suspects_in({str(vars(x).get("__file__")) for x in self.modules})

    def watch(self) -> None:
        """Note the state of all that came, so that `reply` can tell what has changed."""
        self._snapshot = Snapshot((n, x) for n, x in self._copies.items() if not _is_imported(x))
        self._digests = self._digest_all()
        self._store.back_up(self._tensors())

    def snapshot_of(self, root: object, *others: object) -> Callable[[], Snapshot]:
        """Return what takes a snapshot of `others`, and of all that came and can be reached from `root`."""
        came = {id(x) for x in self._copies.values() if not _is_imported(x)}
        reached, waiting = {}, [root]
        while waiting:
            x = waiting.pop()
            if id(x) not in reached and (id(x) in came or type(x) in (tuple, types.MethodType)):
                reached[id(x)] = x
                waiting += _referents(x)
        return lambda: Snapshot(enumerate([*reached.values(), *others]))

    def reply(self, result: object, inputs: object = ()) -> Reply:
        """Pack a call's result with its changes. All ranks must do so, to keep the same tensors.

        `inputs` hold the tensors that only this call uses, of which a patch may keep any view.
        """
        changes = []
        for number, x, change in self._snapshot.changes():
            if not change.can_be_applied:
                raise UnsupportedError(
                    f"{self.suspects} changes a {type(x).__qualname__}, whose state cannot be sent back from "
                    "the workers."
                )
            changes.append((number, change))
        written = {key: self._store[key] for key in sorted(differing(self._digests, self._digest_all()))}
        values = {key: x if x.nbytes <= SMALL_BYTES else None for key, x in written.items()}
        self._store.own.update(key for key, x in values.items() if x is None)
        fleeting = set(map(id, tree_leaves(inputs)))
        lasting = {place_of(x): x for x in self._tensors().values() if id(x) not in fleeting}
        reply = self._pack((changes, result), SMALL_BYTES, lasting)
        if self.modules and has_a_view(lasting.values()):
            raise UnsupportedError(
                f"{self.suspects} keeps both a tensor and a view of it, which the workers cannot follow."
            )
        return reply._replace(written=values)

    def can_be_repeated(self) -> bool:
        """Whether the call has written to no tensor of the caller's, which a second one would get."""
        return not differing(self._digests, self._digest_all())

    def ask(self, question: Question) -> Reply:
        if not self.can_be_repeated():
            raise UnsupportedError(
                f"{self.suspects} writes to a tensor and then uses {question[1]!r}, which is not in the "
                "workers."
            )
        return self._pack(question, sys.maxsize, {})._replace(is_question=True)

    def _find(self, key: tuple[Any, ...]) -> Any:
        if key not in self._found:
            finders: dict[str, Callable[..., Any]] = {
                SHARED: self._shared.__getitem__,
                TENSOR: self._store.__getitem__,
                DEVICE: lambda: self.device,
                UNSENT: lambda _, what: Unsent(what),
            }
            self._found[key] = finders[key[0]](*key[1:])
        return self._found[key]

    def _tensors(self) -> dict[int, Tensor]:
        """Return the tensors that the call has used, by their handles."""
        return {key[1]: x for key, x in self._found.items() if key[0] == TENSOR}  # type: ignore[index]

    def _digest_all(self) -> dict[int, Tensor]:
        """Digest the tensors that the caller has too. Weights are left out."""
        used = self._tensors()
        return {key: digest(x) for key, x in used.items() if type(x) is Tensor and key not in self._store.own}

    def _pack(self, value: object, most_bytes: int, lasting: dict[Hashable, Tensor]) -> Reply:
        """Pickle a value for the caller. Split tensors, and those above `most_bytes`, go by handle.

        It adds the new tensors to `lasting`, by their places. Of two in one place, the first is taken.
        """
        known: dict[int, Hashable] = {
            id(x): (OBJECT, n) for n, x in self._copies.items() if not _is_imported(x)
        }
        known |= {id(x): (SHARED, name) for name, x in self._shared.items()}
        known |= {id(x): key for key, x in self._found.items()}
        payloads: list[TensorPayload] = []

        def reference(x: Any) -> Hashable | None:
            is_new = id(x) not in known and (is_plain_tensor(x) or type(x) is ShardedTensor)
            if is_new and id(x := lasting.setdefault(place_of(x), x)) not in known:
                is_on_device = x.device == self.device
                is_split = type(x) is ShardedTensor and most_bytes == SMALL_BYTES
                if is_split or x.numel() * x.itemsize > most_bytes:
                    known[id(x)] = KEPT, self._store.keep(x), x.shape, x.dtype, is_on_device
                else:
                    known[id(x)] = VALUES, len(payloads)
                    payloads.append(TensorPayload.of(gathered(x), is_on_device))
            return (DEVICE,) if type(x) is torch.device and x == self.device else known.get(id(x))

        stand_ins = [x for x in self._copies.values() if isinstance(x, StandIn)]
        return Reply(Copier(Policy(), reference, stand_ins).pack(value), payloads, {}, self.suspects)


def _is_imported(x: Any) -> bool:
    """Whether it came by name or was made anew, and so is this process's own."""
    if isinstance(x, types.ModuleType) or triton_kernels.is_kernel(x):
        return True
    if not isinstance(x, (type, types.FunctionType)):
        return False
    found: Any = sys.modules.get(x.__module__)
    for name in x.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is x


def _referents(x: Any) -> Iterable[Any]:
    """Return the objects that `x` holds. A function holds its module, whose globals it may change."""
    if isinstance(x, types.FunctionType):
        scope = x.__globals__.get(SELF)
        return [scope, *(x.__closure__ or ()), *(x.__defaults__ or ()), *vars(x).values()]
    if isinstance(x, (StandIn, type)):
        return [*vars(x).values(), *getattr(x, "__bases__", ())]
    own = vars(x).values() if type(x).__dictoffset__ else ()
    return [*gc.get_referents(x), *own]
