"""Make the model in ComfyUI's process read as a loaded one, although only the workers load it.

ComfyUI runs some layers in its own process, and it and its plugins also read weights without calling their
layers. So each parameter is replaced with a `MergedWeight`, and no route leads to the file's values but the
patcher's `backup`, where stock keeps them too.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import MANAGED_ATTRIBUTES, PREFIX
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.nodes.comfy.weights import merging as comfy_merging
from wan_sp.nodes.common.weights.lazy_weight import edited_in_place
from wan_sp.nodes.common.weights.merged_weight import MergedWeight, source_refs
from wan_sp.nodes.common.weights.patches import WeightPatches, patches_of, version_of
from wan_sp.nodes.host.loaded_weights import loaded_dtype, loaded_weight
from wan_sp.sp_backend.torch_internals import override_conversion, parameter_dict
from wan_sp.weights.edits import WriteProbe
from wan_sp.weights.parts import ParamRef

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
        self._kept: dict[Hashable, tuple[ParamRef, WriteProbe]] = {}  # The least recently read comes first.
        self._edited: str | None = None

    @contextmanager
    def loaded(self, patcher: "ParallelPatcher") -> Iterator[None]:
        """Give the layers the weights of a `ParallelPatcher`, which it does not keep alive."""
        with ExitStack() as stack:
            stack.callback(self._drop, 0)
            self._bind_all(patcher, stack)
            del patcher
            yield

    def release(self) -> None:
        """Free the merged weights. Refuse to go on if one was ever written to, as the workers lack that."""
        self._drop(0)
        if self._edited:
            raise edited_in_place(self._edited)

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
        key = ref.key, id(patcher), version_of(patcher)
        if key not in self._kept:
            self._drop(MAX_KEPT_WEIGHTS - 1)
            kept = ParamRef(ref.key, nn.Module(), ref.leaf, ref.source)
            kept.bind(loaded_weight(patcher, ref))
            self._kept[key] = kept, WriteProbe([kept])
            comfy_layers.move_wrappers(ref.layer, patcher.load_device)
        self._kept[key] = self._kept.pop(key)
        return self._kept[key][0].bound

    def _drop(self, count_left: int) -> None:
        while len(self._kept) > count_left:
            ref, probe = self._kept.pop(next(iter(self._kept)))
            if probe.check():  # Through a view, which a `MergedWeight` cannot refuse.
                self._edited = ref.key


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
