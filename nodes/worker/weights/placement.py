"""The placement engine's adapter for ComfyUI's model, which merges the patcher's patches into the weights.

Only the blocks' matrices are ever sharded or offloaded. All else that a forward uses stays on the device.
Every weight on the device is a copy, so the file's mapping is never written to.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy.attributes import PREFIX
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.comfy.weights import layers as comfy_layers
from wan_sp.nodes.common.weights.lazy_weight import is_encoded
from wan_sp.nodes.common.weights.loading import files_of
from wan_sp.nodes.common.weights.patches import WeightPatches
from wan_sp.nodes.families import blocks_of, family_of, widths_of
from wan_sp.nodes.worker.weights.fp8_matmul import Fp8Matmul
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory, release_host_memory
from wan_sp.sp_backend.torch_internals import buffer_dict
from wan_sp.weights.absent_weight import AbsentWeight
from wan_sp.weights.division import Footprint
from wan_sp.weights.edits import WriteProbe
from wan_sp.weights.parts import Block, ParamRef, refs_of, tensors_of
from wan_sp.weights.placement import WeightPlacement
from wan_sp.weights.placement_choice import Demand
from wan_sp.weights.sources import MergeSchedule

MAX_RESIDENT_ADAPTER_BYTES = 2 * 2**30
"""A GGUF file's LoRAs are merged in each forward. Larger ones than this come from host memory each time."""
_UNUSED = "A patch uses the weight {!r} in a forward, where it is not on the GPU."
_OUTSIDE_ITS_BLOCK = (
    "A patch uses the weight {!r} outside its block's forward, where it is not on the GPU. "
    "It would be with weight_placement 'replicate' and a file that is not GGUF."
)


class PlacedWeights(WeightPlacement):
    """Owns the weights of a worker's patcher, and brings them to the device with their patches merged.

    It registers no hooks. The index that the block hooks take is a block's in `blocks_of(model)`.
    """

    USES_INFERENCE_TENSORS = True

    def __init__(self, patcher: Patcher, memory: DeviceMemory) -> None:
        super().__init__(files_of(patcher), memory)
        self._patcher, self._model = patcher, patcher.model.diffusion_model
        self._refs = _remove_unused(self._model)
        matrices = [ref for ref in self._refs if len(ref.source.shape) == 2]
        layers = (set(block.modules()) for block in blocks_of(self._model))
        self._matrices = [[ref for ref in matrices if ref.layer in own] for own in layers]
        self._in_blocks = {ref.key for ref in chain(*self._matrices)}
        self._fp8_matmul = Fp8Matmul(patcher, self._refs, self._in_blocks)
        self._probes: dict[int | None, WriteProbe] = {}  # Of each resident block, and of all else.
        self._writes: list[Tensor | bool] = []  # For each streamed block that has run in this forward.
        self._patches = WeightPatches()
        self._merging = self._patches  # The same, but once placed, with some LoRAs on the device.
        others = (ref for ref in self._refs if ref.key not in self._in_blocks)
        self._other_bytes = sum(x.source.nbytes if is_encoded(x.source) else x.parts.size for x in others)
        encoded = [[ref for ref in block if is_encoded(ref.source)] for block in self._matrices]
        self._encoded = {ref.key for ref in chain(*encoded)}
        self._gguf = self._encoded | {
            x.key for x in chain(*self._matrices) if comfy_layers.is_from_gguf_pack(x.source)
        }
        self.decoded_bytes = max(
            sum(x.source.numel() * x.source.itemsize for x in block) for block in encoded
        )
        """What a block's encoded matrices take during its forward."""
        tensors = tensors_of(self._matrices)
        self._footprint = Footprint(
            [sum(x.size for x in block) for block in tensors],
            source=sum(x.source.nbytes for x in chain(*tensors)),
            others=0,
            widths=widths_of(self._model),
        )
        self._count_patches()
        memory.evictables.add(self)

    def set_patches(self, patches: WeightPatches) -> None:
        """Use these from the next forward on. Weights that neither they nor the last ones change stay."""
        if patches.quantized_dtype != self._patches.quantized_dtype:
            self._unplace()
        self._peaks.clear()
        self._stale = {*(self._stale or ()), *patches.changed_keys(self._patches)}
        self._patches = self._merging = patches
        self._count_patches()

    @torch.inference_mode()
    def prepare(
        self,
        group: Group,
        placement: str,
        fp8_matmul: bool | None,
        demand: Demand,
        may_overlap: bool = False,
        inputs: Hashable = None,
    ) -> None:
        """Make the model ready for a forward. It is a collective of `group`. See `_prepare`."""
        self._prepare(group, placement, demand, lambda: may_overlap, inputs)
        self._fp8_matmul.set(fp8_matmul, self._patches.dtype_for(self._patcher), group)
        group.barrier()

    @torch.inference_mode()
    def finish(self) -> bool:
        """End a forward, and return whether it wrote to a weight. If so, all are read again for the next."""
        self.end_forward()
        self._finish_transfers()
        writes, self._writes = [*self._writes, *(x.check() for x in self._probes.values())], []
        on_device = [x for x in writes if isinstance(x, Tensor)]
        was_written = any(x is True for x in writes) or bool(on_device and torch.stack(on_device).any())
        if was_written:
            self.evict()
        return was_written

    # What the engine asks.

    def footprint(self) -> Footprint:
        return self._footprint

    def _blocks(self) -> Sequence[Block]:
        return self._matrices

    def _merge(self, ref: ParamRef, weight: Tensor) -> Tensor:
        return self._merging.merge(self._patcher, ref, weight)

    def _merge_schedule(self) -> MergeSchedule:
        early = set(filter(self._patches.may_change, self._in_blocks - self._encoded))
        return MergeSchedule(early, self._encoded, self._costly_keys())

    def _set_up(self, device: torch.device, stale: Collection[str] | None) -> None:
        others = [ref for ref in self._refs if ref.key not in self._in_blocks]
        self._probes.pop(None, None)
        for ref in others:
            if stale is None or ref.key in stale:
                ref.bind(self._merge(ref, ref.parts.copy_to(device)))
                if len(ref.source.shape) == 2:
                    self._drop_pages()
        if stale is None:
            for index, block in enumerate(self._matrices):
                self._take_out(index, block)
        self._merging = self._patches.with_adapters_on(device, self._resident_adapters())
        self._set_up_layers(device)
        self._probes[None] = WriteProbe(others)
        release_host_memory()

    def _watch_resident(self, index: int, refs: Block) -> None:
        if refs:
            self._probes[index] = WriteProbe(refs)

    def _watch_streamed(self, refs: Block) -> Callable[[], None]:
        probe = WriteProbe(refs)
        return lambda: self._writes.append(probe.check())

    def _take_out(self, index: int, refs: Block) -> None:
        self._probes.pop(index, None)
        for ref in refs:
            _make_absent(ref, _OUTSIDE_ITS_BLOCK)

    def _release(self) -> None:
        self._merging, self._probes, self._writes = self._patches, {}, []
        for ref in self._refs:
            ref.bind(ref.source)

    # Patches.

    def _costly_keys(self) -> set[str]:
        """Return the keys of the matrices that patches are merged into for good."""
        return set(filter(self._patches.is_patched, self._in_blocks - self._gguf))

    def _resident_adapters(self) -> set[str]:
        """Return the keys of the matrices whose LoRAs stay on the device."""
        return set() if self._patches.adapter_bytes(self._gguf) > MAX_RESIDENT_ADAPTER_BYTES else self._gguf

    def _count_patches(self) -> None:
        costly = self._costly_keys()
        self._footprint = self._footprint._replace(
            others=self._other_bytes + self._patches.adapter_bytes(self._resident_adapters()),
            merged_values=sum(x.source.numel() for x in chain(*self._matrices) if x.key in costly),
        )

    def _set_up_layers(self, device: torch.device) -> None:
        for name, layer in self._model.named_modules(prefix=PREFIX):
            self._patches.set_up(layer, refs_of([(name, layer)]))
            comfy_layers.move_wrappers(layer, device)
            buffers = buffer_dict(layer)
            buffers.update({leaf: x.to(device) for leaf, x in buffers.items() if x is not None})


def _remove_unused(model: nn.Module) -> list[ParamRef]:
    """Take away the weights of the layers that no forward uses, and return the others."""
    unused, kept = tuple(f"{PREFIX}.{name}." for name in family_of(model).before_sampling), []
    for ref in refs_of(model.named_modules(prefix=PREFIX)):
        if ref.key.startswith(unused):
            _make_absent(ref, _UNUSED)
        else:
            kept.append(ref)
    return kept


def _make_absent(ref: ParamRef, message: str) -> None:
    """Bind a placeholder that refuses any use, with the weight's key put into `message`."""
    ref.bind(nn.Parameter(AbsentWeight(ref.source.shape, ref.source.dtype, message.format(ref.key)), False))
