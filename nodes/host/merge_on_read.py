"""Make the model in ComfyUI's process read as a loaded one, although only the workers load it.

ComfyUI runs some layers in its own process, and it and its plugins also read weights without calling their
layers. So each parameter is replaced with a `MergedWeight`, and no route leads to the file's values but the
patcher's `backup`, where stock keeps them too.

A write goes to the merged weight, and lasts as in stock: for good, or if that has patches, until they change.
The workers lack it, so the model then runs on one GPU.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import MANAGED_ATTRIBUTES, PREFIX
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.nodes.comfy.weights import merging as comfy_merging
from wan_sp.nodes.common.weights.merged_weight import MergedWeight, source_refs
from wan_sp.nodes.common.weights.patches import WeightPatches, patches_of, version_of
from wan_sp.nodes.host.loaded_weights import loaded_dtype, loaded_weight
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.torch_internals import is_storage_shared, override_conversion, parameter_dict
from wan_sp.weights.edits import differing, digest
from wan_sp.weights.parts import ParamRef, parts_of

if TYPE_CHECKING:
    from wan_sp.nodes.host.model import ParallelPatcher

MAX_KEPT_WEIGHTS = 8
"""A layer reads its weight several times in one call, and a kernel may hold the addresses of a few."""


class MergeOnRead:
    """Merges the weights of one model as they are read, and keeps only the last few.

    Args:
        layers: The model's own, by name, without any node's patches.
    """

    def __init__(self, layers: Mapping[Hashable, nn.Module]) -> None:
        self._layers: dict[nn.Module, str] = {}
        for name, layer in layers.items():  # A layer that is shared goes by its first name, as in a patcher.
            self._layers.setdefault(layer, f"{PREFIX}.{name}".rstrip("."))
        self._kept: dict[Hashable, _Kept] = {}  # The least recently read comes first.
        self._edited: dict[Hashable, _Kept] = {}
        self._edited_sources: list[str] = []

    @contextmanager
    def loaded(self, patcher: "ParallelPatcher") -> Iterator[None]:
        """Give the layers the weights of a `ParallelPatcher`, which it does not keep alive."""
        with ExitStack() as stack:
            self._bind_all(patcher, stack)
            stack.callback(self._unload)
            del patcher
            yield

    def release(self, patcher: Patcher) -> None:
        """Free the merged weights.

        Raises:
            UnsupportedError: A node has written to one of this patcher's.
        """
        self._drop(0)
        self._edited = {key: x for key, x in self._edited.items() if x.lasts_under(patcher)}
        if keys := [*self._edited_sources, *(x.ref.key for x in self._edited.values())]:
            raise UnsupportedError(f"A node has edited the weight {keys[0]!r} in place.")

    def loading_would_undo_edits(self, patcher: Patcher) -> bool:
        """Whether a node has written to a weight with patches, which loading would merge anew."""
        self._drop(0)
        return any(x.is_patched and x.lasts_under(patcher) for x in self._edited.values())

    def _unload(self) -> None:
        """Make each edit to a weight without patches its source."""
        self._drop(0)
        self._kept.clear()
        for kept in [x for x in self._edited.values() if not x.is_patched]:
            self._edited_sources.append(self._edited.pop(kept.ref.key).ref.key)
            if type(weight := kept.ref.bound) is MergedWeight:
                weight.source = kept.as_source()

    def _bind_all(self, patcher: "ParallelPatcher", stack: ExitStack) -> None:
        patches, weak = patches_of(patcher), weakref.ref(patcher)
        # An object patch may have moved a layer, or taken it out of the model.
        paths = {layer: name for name, layer in patcher.model.named_modules()}
        for layer, name in self._layers.items():
            refs = source_refs([(name, layer)])
            if refs:
                stack.enter_context(_set_up(layer, refs, patches))
            for ref in refs:
                shape, dtype = patches.shape_of(ref), loaded_dtype(patcher, patches, ref)
                read = _Read(self._merged, weak, ref)
                weight = MergedWeight(ref.source, read, shape, dtype, patcher.load_device)
                ref.bind(nn.Parameter(weight, requires_grad=False))
                if layer in paths:
                    stack.callback(comfy_merging.back_up(patcher, f"{paths[layer]}.{ref.leaf}", ref.source))

    def _merged(self, patcher: "ParallelPatcher", ref: ParamRef) -> Tensor:
        version = version_of(patcher)
        is_patched = any(ref.key in x for x in (patcher.patches, *patcher.hook_patches.values()))
        key = (ref.key, version) if is_patched else ref.key
        if key in self._edited:
            return self._edited[key].weight
        if key not in self._kept:
            self._drop(MAX_KEPT_WEIGHTS - 1)
            self._kept[key] = _Kept(ref, loaded_weight(patcher, ref), version, is_patched)
            comfy_layers.move_wrappers(ref.layer, patcher.load_device)
        self._kept[key] = self._kept.pop(key)
        return self._kept[key].weight

    def _drop(self, count_left: int) -> None:
        """Free all but the latest few, and those of which a node has a view that it may yet write to."""
        oldest = dict(islice(self._kept.items(), max(0, len(self._kept) - count_left)))
        before = {key: x.first_digest for key, x in oldest.items()}
        written = differing(before, {key: x.digest() for key, x in oldest.items()})
        for key, kept in oldest.items():
            if key in written:
                self._edited[key] = self._kept.pop(key)
            elif not kept.has_views():
                del self._kept[key]


class _Kept:
    """One merged weight."""

    def __init__(self, ref: ParamRef, weight: Tensor, version: Hashable, is_patched: bool) -> None:
        self.ref, self.version, self.is_patched = ref, version, is_patched
        self.weight = nn.Parameter(weight, requires_grad=False) if type(weight) is Tensor else weight
        self.first_digest = self.digest()

    def digest(self) -> Tensor:
        return torch.cat([digest(x.source).to(self.weight.device) for x in parts_of(self.weight).tensors])

    def lasts_under(self, patcher: Patcher) -> bool:
        """Whether stock would still have a write to it."""
        return not self.is_patched or self.version == version_of(patcher)

    def has_views(self) -> bool:
        return type(self.weight) is nn.Parameter and is_storage_shared(self.weight)

    def as_source(self) -> Tensor:
        return nn.Parameter(parts_of(self.weight).copy_to(self.ref.source.device), requires_grad=False)


class _Read:
    """Returns one weight as a patcher has it, or as the file has it once that patcher is gone."""

    def __init__(
        self, merge: Callable[[Any, ParamRef], Tensor], patcher: "weakref.ref[ParallelPatcher]", ref: ParamRef
    ) -> None:
        self._merge, self._patcher, self._ref = merge, patcher, ref

    def __call__(self) -> Tensor:
        patcher = self._patcher()
        return self._ref.source if patcher is None else self._merge(patcher, self._ref)

    @property
    def is_patched(self) -> bool:
        patcher = self._patcher()
        return patcher is not None and patches_of(patcher).is_patched(self._ref.key)


@contextmanager
def _set_up(layer: nn.Module, refs: Sequence[ParamRef], patches: WeightPatches) -> Iterator[None]:
    """Give a layer the attributes of a loaded one. Afterwards it has its own again, and its sources."""
    before = {name: x for name, x in vars(layer).items() if name in MANAGED_ATTRIBUTES}
    patches.set_up(layer, refs)
    comfy_layers.set_casting(layer, True, patches.force_cast)  # A node's input may be on any device.
    comfy_layers.mark_as_merged(layer)
    override_conversion(layer, partial(_convert_sources, layer))
    vars(layer)["state_dict"] = partial(_state_dict, layer)
    try:
        yield
    finally:
        for name in MANAGED_ATTRIBUTES & vars(layer).keys() - before.keys():
            del vars(layer)[name]
        vars(layer).update(before)
        parameter_dict(layer).update({leaf: x.source for leaf, x in _merged_weights(layer).items()})


def _merged_weights(layer: nn.Module) -> dict[str, MergedWeight]:
    return {leaf: x for leaf, x in parameter_dict(layer).items() if type(x) is MergedWeight}


@contextmanager
def _with_parameters(layer: nn.Module, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    before = {leaf: parameter_dict(layer)[leaf] for leaf in parameters}
    parameter_dict(layer).update(parameters)
    try:
        yield
    finally:
        parameter_dict(layer).update(before)


def _convert_sources(layer: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Do what `Module.to` does. It would store the merged weights in place of their sources."""
    weights = _merged_weights(layer)
    with _with_parameters(layer, {leaf: x.source for leaf, x in weights.items()}):
        comfy_layers.convert_layer(layer, *args, **kwargs)
        for leaf, x in weights.items():
            x.source = parameter_dict(layer)[leaf]
    return layer


def _state_dict(layer: nn.Module, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return a layer's state dict without merging anything, as each LoRA's loader lists all the keys."""
    count, prefix = len(kwargs.get("destination") or ()), kwargs.get("prefix", "")
    weights = _merged_weights(layer)
    with _with_parameters(layer, {leaf: x.source for leaf, x in weights.items()}):
        state = type(layer).state_dict(layer, *args, **kwargs)
    patched = {leaf: x for leaf, x in weights.items() if x.read.is_patched}  # type: ignore[attr-defined]
    for key in list(islice(reversed(state), len(state) - count)):
        name, x = key.removeprefix(prefix), state[key]
        weight = next((each for leaf, each in patched.items() if name.startswith(leaf)), None)
        if weight is None or "." in name or x.is_meta:
            continue
        if name in patched and (x.shape, x.dtype) == (weight.source.shape, weight.source.dtype):
            state[key] = weight
        else:  # The bytes or a scale of a quantized weight.
            state[key] = MergedWeight(
                x, partial(_merged_part, layer, weights, name), x.shape, x.dtype, weight.device
            )
    return state


def _merged_part(layer: nn.Module, weights: Mapping[str, MergedWeight], name: str) -> Tensor:
    with _with_parameters(layer, {leaf: x.read() for leaf, x in weights.items()}):
        return type(layer).state_dict(layer)[name]
