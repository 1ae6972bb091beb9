"""The placement engine's adapter for ComfyUI's model, which merges the patcher's patches into the weights.

Only the blocks' matrices are ever sharded or offloaded. All else that a forward uses stays on the device.
Every weight on the device is a copy, so the file's mapping is never written to.
"""

from collections.abc import Callable, Sequence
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
from wan_sp.weights import PLACEMENTS
from wan_sp.weights.absent_weight import AbsentWeight
from wan_sp.weights.edits import WriteProbe
from wan_sp.weights.parts import Block, ParamRef, refs_of, tensors_of
from wan_sp.weights.placement import Footprint, WeightPlacement
from wan_sp.weights.resident import ResidentLoader
from wan_sp.weights.streaming import MergeSchedule

MAX_OFFLOADED_ADAPTER_BYTES = 2 * 2**30
"""Under "offload", larger LoRAs stay in host memory too, though each merge then waits for their copy."""
_UNUSED = "A patch uses the weight {!r} in a forward, where it is not on the GPU; bypass it."
_OUTSIDE_ITS_BLOCK = (
    "A patch uses the weight {!r} outside its block's forward, where it is not on the GPU; "
    "bypass its node, or use weight_placement 'replicate' and a file that is not GGUF."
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
        self._activations = 0  # Of the last forward.
        self._probes: list[WriteProbe] = []  # Of the resident weights.
        self._writes: list[Tensor | bool] = []  # For each streamed block that has run in this forward.
        self._stale: set[str] | None = None  # The keys to merge again, if the patches have changed.
        self._patches = WeightPatches()
        self._merging = self._patches  # The same, but once placed, with some LoRAs on the device.
        others = (ref for ref in self._refs if ref.key not in self._in_blocks)
        self._other_bytes = sum(x.source.nbytes if is_encoded(x.source) else x.parts.size for x in others)
        tensors = tensors_of(self._matrices)
        self._footprint = Footprint(
            [sum(x.size for x in block) for block in tensors],
            source=sum(x.source.nbytes for x in chain(*tensors)),
            others={},
            widths=widths_of(self._model),
        )
        self._count_patches()
        memory.evictables.add(self)

    def set_patches(self, patches: WeightPatches) -> None:
        """Use these from the next forward on. Weights that neither they nor the last ones change stay."""
        # A forward that was cut short has merged only some blocks with the old patches.
        if patches.quantized_dtype != self._patches.quantized_dtype or self._is_loading:
            self._unplace()
        self._stale = {*(self._stale or ()), *patches.changed_keys(self._patches)}
        self._patches = self._merging = patches
        self._count_patches()

    @torch.inference_mode()
    def prepare(
        self,
        group: Group,
        placement: str,
        fp8_matmul: bool | None,
        activations: int,
        tokens: int = 0,
        may_overlap: bool = False,
    ) -> None:
        """Make the model ready for a forward. It is a collective of `group`. See `_prepare`."""
        self._activations = activations
        self._prepare(group, placement, activations, tokens, lambda: may_overlap)
        self._fp8_matmul.set(fp8_matmul, self._patches.dtype_for(self._patcher), group)
        group.barrier()

    @torch.inference_mode()
    def finish(self) -> bool:
        """End a forward, and return whether it wrote to a weight. If so, all are read again for the next."""
        self._finish_transfers()
        writes, self._writes = [*self._writes, *(x.check() for x in self._probes)], []
        on_device = [x for x in writes if isinstance(x, Tensor)]
        was_written = any(x is True for x in writes) or bool(on_device and torch.stack(on_device).any())
        if was_written:
            self.evict()
        return was_written

    def give_head_start(self, successor: WeightPlacement, placement: str) -> None:
        """Start to load the model that runs next, under its placement. Call it between two forwards."""
        if successor.is_cold:
            self.expect(successor)
            self._start_successor(placement, self._activations)

    # What the engine asks.

    def footprint(self) -> Footprint:
        return self._footprint

    def _blocks(self, placement: str) -> Sequence[Block]:
        """Under "replicate", encoded matrices are moved if there are any, and the others are merged here."""
        encoded = [[ref for ref in block if is_encoded(ref.source)] for block in self._matrices]
        return encoded if placement == "replicate" and any(encoded) else self._matrices

    def _merge(self, ref: ParamRef, weight: Tensor) -> Tensor:
        return self._merging.merge(self._patcher, ref, weight)

    def _merge_schedule(self, placement: str) -> MergeSchedule:
        late = self._late_keys(placement)
        return MergeSchedule(set(filter(self._patches.may_change, self._in_blocks - late)), late)

    def _needs_placing(self) -> bool:
        return self.current is None or self._stale is not None

    def _place(self, placement: str, group: Group, ahead: ResidentLoader | None) -> None:
        """Bring all the weights to the device, or those whose patches have changed if the rest are there."""
        is_new, late = self.current is None, self._late_keys(placement)
        stale = {ref.key for ref in self._refs} if is_new else self._stale or set()
        blocks = self._blocks(placement)
        is_merged_here = placement == "replicate" and not is_new  # Its blocks are resident by now.
        moved = late if is_merged_here else {ref.key for ref in chain(*blocks)}
        resident = [ref for ref in self._refs if ref.key not in moved]
        self._probes = []
        for ref in resident:
            if ref.key in stale:
                ref.bind(self._merge(ref, ref.parts.copy_to(group.device)))
                if len(ref.source.shape) == 2:
                    self._drop_pages()
        if is_new or not stale.isdisjoint(moved - late):  # Shards are kept merged.
            for ref in chain(*blocks):
                _make_absent(ref, _OUTSIDE_ITS_BLOCK)
            super()._place(placement, group, ahead)
        self._merging = self._patches.with_adapters_on(group.device, self._resident_adapters(placement))
        self._set_up_layers(group.device)
        self._probes, self._stale = [WriteProbe(resident)], None
        release_host_memory()

    def _watch_resident(self, block: Block) -> None:
        self._probes.append(WriteProbe(block))
        if not self._pending:
            release_host_memory()

    def _watch_streamed(self, block: Block) -> Callable[[], None]:
        probe = WriteProbe(block)
        return lambda: self._writes.append(probe.check())

    def _release(self) -> None:
        self._merging, self._probes, self._writes = self._patches, [], []
        for ref in self._refs:
            ref.bind(ref.source)

    def _after_sharding(self) -> None:
        super()._after_sharding()
        release_host_memory()  # Merging may have taken some.

    # Patches.

    def _late_keys(self, placement: str) -> set[str]:
        """Return the keys of the matrices that are merged in each forward, having no place to stay merged."""
        return {x.key for x in chain(*self._matrices) if placement == "offload" or is_encoded(x.source)}

    def _resident_adapters(self, placement: str) -> set[str]:
        """Return the keys of the matrices whose LoRAs stay on the device."""
        late = self._late_keys(placement)
        is_large = self._patches.adapter_bytes(late) > MAX_OFFLOADED_ADAPTER_BYTES
        return set() if placement == "offload" and is_large else late

    def _count_patches(self) -> None:
        """Add to the footprint what merging in each forward takes: the LoRAs, and one merged block."""
        others, patched = {}, set(filter(self._patches.is_patched, self._in_blocks))
        for placement in PLACEMENTS:
            late = self._late_keys(placement)
            in_forward = patched if placement == "shard" else patched & late  # Shards are in the first.
            merged = (
                [x.source for x in block if is_encoded(x.source) or x.key in in_forward]
                for block in self._matrices
            )
            largest = max(sum(x.numel() * x.itemsize for x in block) for block in merged)
            adapters = self._patches.adapter_bytes(self._resident_adapters(placement))
            others[placement] = self._other_bytes + adapters + largest
        plain = (x.source for x in chain(*self._matrices) if x.key in patched and not is_encoded(x.source))
        self._footprint = self._footprint._replace(others=others, merged_values=sum(x.numel() for x in plain))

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
