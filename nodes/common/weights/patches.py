"""What a patcher changes in its model's weights, and merging that as stock ComfyUI does."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy import patcher as comfy_patcher
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.nodes.comfy.weights import merging as comfy_merging
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.weights.lazy_weight import LazyWeight
from wan_sp.nodes.common.weights.loading import paged_layers
from wan_sp.nodes.common.weights.merged_weight import source_refs
from wan_sp.nodes.mirror import baseline
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.weights.parts import ParamRef

ByKey = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class WeightPatches:
    """All by which a patcher's weights differ from the file's."""

    patches: ByKey = field(default_factory=dict)
    """LoRAs, merges and the like, as ComfyUI lists them."""
    patches_id: Hashable = None
    """The same as long as `patches` are, so that a change of hooks merges no more than it must."""
    hooks: ByKey = field(default_factory=dict)
    """The patches of the hooks that apply now."""
    wrappers: ByKey = field(default_factory=dict)
    compute_dtype: torch.dtype | None = None
    force_cast: bool = False
    paged: Collection[str] = ()
    """The layers whose patches are merged as dynamic VRAM merges them."""
    code: baseline.Deltas = field(default_factory=dict)
    """What plugins have replaced of ComfyUI's code for merging, if this is not their own process."""

    def changed_keys(self, old: "WeightPatches") -> set[str]:
        """Return the keys whose merged weights may differ from those of `old`."""
        hooked = {*self.hooks, *old.hooks}
        return hooked if self.patches_id == old.patches_id else {*hooked, *self.patches, *old.patches}

    def may_change(self, key: str) -> bool:
        """Whether `merge` may return another weight than it is given, unless that is a lazy one."""
        return self.is_patched(key) or self.quantized_dtype is not None

    def is_patched(self, key: str) -> bool:
        return key in self.patches or key in self.hooks

    def shape_of(self, ref: ParamRef) -> torch.Size:
        """Return the shape of the weight that `merge` returns."""
        patches = self.patches.get(ref.key, ()) if comfy_layers.is_loaded_by_itself(ref.layer) else ()
        return comfy_merging.merged_shape(ref.key, patches, ref.source)

    def adapter_bytes(self, keys: Collection[str]) -> int:
        """Return the bytes that `with_adapters_on` moves."""
        sizes: list[int] = []
        self._map_adapters(keys, lambda x: sizes.append(x.nbytes))
        return sum(sizes)

    def with_adapters_on(self, device: torch.device, keys: Collection[str]) -> "WeightPatches":
        """Return the same with these weights' LoRAs on a device, to be merged again in each forward."""
        return self._map_adapters(keys, lambda x: x.to(device))

    def _map_adapters(self, keys: Collection[str], convert: Any) -> "WeightPatches":
        patches, hooks = (
            {key: comfy_merging.map_adapters(x, convert) if key in keys else x for key, x in by_key.items()}
            for by_key in (self.patches, self.hooks)
        )
        return replace(self, patches=patches, hooks=hooks)

    def merge(self, patcher: Patcher, ref: ParamRef, weight: Tensor) -> Tensor:
        """Return `weight`, a copy of `ref.source`, as its layer is to have it. It is not written to."""
        weight = weight.dense() if isinstance(weight, LazyWeight) else weight
        patches, hooks, before = self.patches.get(ref.key), self.hooks.get(ref.key), ref.bound
        if hooks and comfy_layers.is_from_gguf_pack(weight):
            raise UnsupportedError(
                "The workers merge no hook LoRAs into a model from ComfyUI-GGUF's loader, but they do into "
                "one from Load Wan Model (multi-GPU)."
            )
        if weight.is_cuda and not comfy_layers.is_from_gguf_pack(weight):  # That one would keep the copies.
            move = partial(_start_copy, weight.device)
            patches, hooks = (comfy_merging.map_adapters(x or (), move) for x in (patches, hooks))
        with ExitStack() as stack:
            replaced = watched.namespaces_at(self.code)
            stack.enter_context(baseline.applied(replaced, self.code, watched.is_code_state))
            stack.callback(ref.bind, before)
            ref.bind(weight)
            is_paged = ref.layer_name in self.paged
            if patches and is_paged and self.shape_of(ref) == weight.shape:  # A resized one is not paged.
                dtype = self.dtype_for(patcher)
                ref.bind(comfy_merging.merged_as_paged(ref.key, patches, ref.layer, weight, dtype))
            elif patches and comfy_layers.is_loaded_by_itself(ref.layer):
                comfy_merging.merge(patcher, ref.key, patches, weight.device)
            merged = comfy_merging.with_hooks(patcher, ref.key, hooks, weight) if hooks else ref.bound
        if self.quantized_dtype and comfy_layers.is_quantized(merged):
            return merged.to(self.quantized_dtype)
        return merged

    def dtype_for(self, patcher: Patcher) -> torch.dtype:
        """Return the dtype that a patcher's model computes in, with these patches."""
        return self.compute_dtype or patcher.model.get_dtype_inference()

    def set_up(self, layer: nn.Module, refs: Sequence[ParamRef]) -> None:
        """Have a layer cast and wrap its weights as it calls them. `refs` are its own."""
        is_cast = self.force_cast or bool(self.compute_dtype) or any(x.source.itemsize == 1 for x in refs)
        comfy_layers.set_casting(layer, is_cast, self.force_cast)
        for ref in refs:
            comfy_layers.set_wrappers(layer, ref.leaf, self.wrappers.get(ref.key, ()))

    @property
    def quantized_dtype(self) -> torch.dtype | None:
        """The dtype that quantized weights must claim, or their layers would dequantize them to cast them."""
        return None if self.force_cast else self.compute_dtype


def _start_copy(device: torch.device, x: Tensor) -> Tensor:
    """Copy a LoRA's tensor through pinned memory. From other memory the host would wait for the GPU."""
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu else x


def patches_of(patcher: Patcher) -> WeightPatches:
    hooks = patcher.get_combined_hook_patches(patcher.current_hooks)
    return WeightPatches(
        patcher.patches,
        _patches_id(patcher),
        hooks,
        patcher.weight_wrapper_patches,
        comfy_merging.compute_dtype(patcher),
        patcher.force_cast_weights,
        paged_layers(patcher) if _stays_dynamic(patcher) else (),
    )


def version_of(patcher: Patcher) -> Hashable:
    """Return a value that changes whenever `patches_of` does. Refuse patches that cannot be applied."""
    _check_layers(patcher)
    applied = comfy_merging.applied_hooks(patcher)
    is_patched = patcher.patches or patcher.weight_wrapper_patches or applied
    dtype = comfy_merging.compute_dtype(patcher)
    merged = (patcher.patches_uuid, _stays_dynamic(patcher)) if is_patched else None
    return merged, applied, dtype, patcher.force_cast_weights


def _patches_id(patcher: Patcher) -> Hashable:
    return (patcher.patches_uuid.int, _stays_dynamic(patcher)) if patcher.patches else None


def _stays_dynamic(patcher: Patcher) -> bool:
    """Stock turns dynamic VRAM off for hooks, and for TorchCompileModel."""
    return not (patcher.hook_patches or comfy_patcher.compile_keys()[1] in patcher.model_options)


def _check_layers(patcher: Patcher) -> None:
    """Refuse a patch to a layer that a node has replaced or moved: workers merge into the file's layers."""
    for name, new in patcher.object_patches.items():
        old = patcher.object_patches_backup.get(name)
        if isinstance(new, nn.Module) and isinstance(old, nn.Module):
            now = dict(new.named_modules(prefix=name))
            moved = ((path, x) for path, x in old.named_modules(prefix=name) if now.get(path) is not x)
            for ref in source_refs(moved):
                by_keys = (patcher.patches, patcher.weight_wrapper_patches, *patcher.hook_patches.values())
                if any(ref.key in each for each in by_keys):
                    raise UnsupportedError(
                        f"A node replaces the layer of {ref.key!r}, which a LoRA or a merge also changes."
                    )
