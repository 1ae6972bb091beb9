"""Place the weights of ComfyUI's model on one rank: replicated, sharded over the ranks, or in host memory.

Only the blocks' matrices are ever sharded or offloaded. All else that a forward uses stays on the device.
Every weight on the device is a copy, so the file's mapping is never written to.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wan_sp.nodes.comfy import weights as comfy_weights
from wan_sp.nodes.common.weights.lazy_weight import is_encoded
from wan_sp.nodes.common.weights.loading import check_files, drop_pages, files_of
from wan_sp.nodes.common.weights.patches import WeightPatches
from wan_sp.nodes.families import family_of, widths_of
from wan_sp.nodes.worker.weights.fp8_matmul import Fp8Matmul
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory, release_host_memory
from wan_sp.sp_backend.torch_internals import buffer_dict
from wan_sp.weights import PLACEMENTS
from wan_sp.weights.head_start import HeadStart
from wan_sp.weights.parts import Slot, WriteProbe, parts_of, slots_of
from wan_sp.weights.pending import Landing
from wan_sp.weights.placement_choice import (
    PlacementChoice,
    StreamingWork,
    candidates,
    cover_flops,
    fastest_of,
    fits_cfg_parallel,
    placement_bytes,
)
from wan_sp.weights.prefetch import ShardedPrefetcher
from wan_sp.weights.resident import ResidentLoader
from wan_sp.weights.streaming import BlockStream, absent

_MOST_OFFLOADED_ADAPTER_BYTES = 2 * 2**30
"""Under "offload", larger LoRAs stay in host memory too, though each merge then waits for their copy."""


def _without(model: Any, unused: Sequence[str]) -> list[Slot]:
    """Take away the weights of the layers that no forward uses, and return the others."""
    prefixes, kept = tuple(f"{comfy_weights.PREFIX}.{name}." for name in unused), []
    for slot in slots_of(model.named_modules(prefix=comfy_weights.PREFIX)):
        if slot.key.startswith(prefixes):
            why = f"A patch uses the weight {slot.key!r} in a forward, where it is not on the GPU; bypass it."
            slot.bind(absent(slot, why))
        else:
            kept.append(slot)
    return kept


class PlacedWeights:
    """Owns the weights of a worker's patcher, and brings them to the device with their patches merged."""

    def __init__(self, patcher: Any, memory: DeviceMemory) -> None:
        self.current: str | None = None
        self._patcher, self._memory = patcher, memory
        self._model = patcher.model.diffusion_model
        family = family_of(self._model)
        self._slots = _without(self._model, family.before_sampling)
        self._widths = widths_of(self._model)
        self._matrices: list[list[Slot]] = []
        for index, block in enumerate(family.blocks(self._model)):
            layers = set(block.modules())
            self._matrices.append([x for x in self._slots if x.layer in layers and len(x.source.shape) == 2])
            block.register_forward_pre_hook(partial(self._enter, index), prepend=True)
            late = next((getattr(block, x) for x in family.after_exchange if hasattr(block, x)), block)
            late.register_forward_pre_hook(partial(self._prefetch, index + 1))
            block.register_forward_hook(self._leave, always_call=True)
        self._in_blocks = {slot.key for block in self._matrices for slot in block}
        self._block_bytes = [sum(parts_of(x.source).size for x in block) for block in self._matrices]
        in_file = (x for block in self._matrices for slot in block for x in parts_of(slot.source).tensors)
        self._source_bytes = sum(x.source.nbytes for x in in_file)
        others = (slot.source for slot in self._slots if slot.key not in self._in_blocks)
        self._other_bytes = sum(x.nbytes if is_encoded(x) else parts_of(x).size for x in others)
        self._fp8_matmul = Fp8Matmul(patcher, self._slots, self._in_blocks)
        self._choice = PlacementChoice()
        self._group = Group(memory.device)  # The ranks among which the weights were last placed.
        self._stream: BlockStream | None = None
        self._landing: Landing | None = None
        self._probes: list[WriteProbe] = []
        # The matrices that "replicate" loads in the background: the encoded ones if it has any, or else all.
        encoded = [[x for x in block if is_encoded(x.source)] for block in self._matrices]
        self._in_background = encoded if any(encoded) else self._matrices
        self._sources = [
            [x for slot in block for x in parts_of(slot.source).tensors] for block in self._in_background
        ]
        self._head_start = HeadStart()
        self._successor: weakref.ref[PlacedWeights] | None = None
        self._activations, self._is_alone = 0, True  # Of the last forward.
        self._stale: set[str] | None = None  # The keys to merge again, if the patches have changed.
        self._patches = self._on_device = WeightPatches()
        self._extra = self._extra_bytes()
        memory.evictables.add(self)

    def set_patches(self, patches: WeightPatches) -> None:
        """Use these from the next forward on. Weights that neither they nor the last ones change stay."""
        # Blocks that have yet to be merged would get the old patches.
        is_loading = self._landing or (self._shards and not self._shards.is_loaded)
        if patches.quantized_dtype != self._patches.quantized_dtype or is_loading:
            self._unplace()
        self._stale = {*(self._stale or ()), *patches.changed_keys(self._patches)}
        self._patches, self._on_device = patches, WeightPatches()
        self._extra = self._extra_bytes()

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
        """Make the model ready for a forward. It is a collective of `group`.

        Args:
            may_overlap: Whether the forward reads each matrix only within its block, and so may begin while
                later blocks are still being loaded.
        """
        sizes = self._sizes(group.size)
        self._activations, self._is_alone = activations, group.size == 1
        if self.current == "shard" and self._group.device_group is not group.device_group:
            self._unplace()
        if placement == "auto":
            work = self._work(tokens)
            placement = self._choice.choose(sizes, activations, work, self.current, group, self._memory)
        if placement != self.current:
            self._unplace()
        ahead = self._head_start.claim(self._sources if placement == "replicate" else None)
        to_come = 0 if self.current else sizes[placement] - (ahead.resident_bytes if ahead else 0)
        self._memory.evict_until(activations + to_come, keep=self)
        if self.current is None or self._stale is not None:
            self._place(placement, group, ahead)
        shards = self._shards
        if placement == "offload" or self._landing or (shards and not shards.is_loaded):
            check_files(self._patcher)
        if shards:
            shards.begin(may_overlap)
        if not may_overlap:
            for index in range(len(self._matrices)):
                self._land(index)
        self._fp8_matmul.set(fp8_matmul, self._patches.dtype_for(self._patcher), group)
        group.barrier()  # Wait here for a rank that is still reading: NCCL would time out.

    @torch.inference_mode()
    def finish(self) -> bool:
        """End a forward, and return whether it wrote to a weight. If so, all are read again for the next."""
        if self._landing:
            self._landing.close()
        writes = [*(self._stream.finish() if self._stream else ()), *(x.check() for x in self._probes)]
        on_device = [x for x in writes if isinstance(x, Tensor)]
        was_written = any(x is True for x in writes) or bool(on_device and torch.stack(on_device).any())
        if was_written:
            self.evict()
        return was_written

    # The model that runs next.

    @torch.inference_mode()
    def get_head_start(self, running: "PlacedWeights", placement: str) -> None:
        """Start to load in the background, between two forwards of the model that runs before this one."""
        if self.current or self._head_start.has_begun:
            return
        running.forget_successor()
        running._successor = weakref.ref(self)
        self._head_start.read(files_of(self._patcher), running._source_bytes * (running.current == "offload"))
        if running.current == fastest_of(placement) == "replicate":
            with suppress(InputError):  # Its own forward raises it again.
                check_files(self._patcher)
                after_reading = partial(drop_pages, self._patcher)
                self._head_start.load(self._sources, self._memory, running._activations, after_reading)

    def forget_successor(self) -> None:
        """End the head start of the model that was to run next, and free its memory."""
        if successor := self._successor and self._successor():
            successor._head_start.evict()
        self._successor = None

    # Memory.

    def lacks(self, ranks: int, placement: str, activations: int) -> bool:
        """Whether more free memory would let it run faster, or at all."""
        needed = self._sizes(ranks)[fastest_of(placement)] + activations
        return needed > self._memory.free_bytes() + self.resident_bytes + self._head_start.resident_bytes

    def fits_cfg_parallel(
        self, group: Group, tokens: int, placement: str, among_all: int, in_cfg_group: int
    ) -> bool:
        """Whether CFG parallel keeps the placement, given the activation bytes without it and with it."""
        needs = (self._sizes(group.size), among_all), (self._sizes(group.size // 2), in_cfg_group)
        return fits_cfg_parallel(placement, candidates(self._work(tokens), group), *needs, self._memory)

    @property
    def resident_bytes(self) -> int:
        return self._sizes(self._group.size)[self.current] if self.current else 0

    def evict(self) -> None:
        self._head_start.evict()
        self._unplace()

    @torch.inference_mode()
    def _unplace(self) -> None:
        if self._stream:
            self._stream.finish()
        if self._landing:
            self._landing.close()
        self.current = self._stream = self._landing = None
        self._on_device, self._probes = WeightPatches(), []
        for slot in self._slots:
            slot.bind(slot.source)

    @property
    def _shards(self) -> ShardedPrefetcher | None:
        prefetcher = self._stream and self._stream.prefetcher
        return prefetcher if isinstance(prefetcher, ShardedPrefetcher) else None

    def _sizes(self, ranks: int) -> dict[str, int]:
        return {
            each: size + self._other_bytes + self._extra[each]
            for each, size in placement_bytes(self._block_bytes, ranks).items()
        }

    def _work(self, tokens: int) -> StreamingWork:
        slots, patched = (
            [x for block in self._matrices for x in block],
            {*self._patches.patches, *self._patches.hooks},
        )
        merged = sum(x.source.numel() for x in slots if x.key in patched and not is_encoded(x.source))
        cover = len(self._matrices) * cover_flops(*self._widths, tokens)
        return StreamingWork(sum(self._block_bytes), self._source_bytes, cover, merged)

    def _extra_bytes(self) -> dict[str, int]:
        """Return what merging in each forward takes under each placement: the LoRAs, and one merged block."""
        extra, patched = {}, {*self._patches.patches, *self._patches.hooks}
        for placement in PLACEMENTS:
            late = self._late_keys(placement)
            in_forward = patched if placement == "shard" else patched & late  # Shards are in the first.
            merged = (
                [x.source for x in block if is_encoded(x.source) or x.key in in_forward]
                for block in self._matrices
            )
            largest = max(sum(x.numel() * x.itemsize for x in block) for block in merged)
            extra[placement] = self._patches.adapter_bytes(self._resident_adapters(placement)) + largest
        return extra

    def _late_keys(self, placement: str) -> set[str]:
        """Return the keys of the matrices that are merged in each forward, having no place to stay merged."""
        slots = (slot for block in self._matrices for slot in block)
        return {slot.key for slot in slots if placement == "offload" or is_encoded(slot.source)}

    def _resident_adapters(self, placement: str) -> set[str]:
        """Return the keys of the matrices whose LoRAs stay on the device."""
        late = self._late_keys(placement)
        is_large = self._patches.adapter_bytes(late) > _MOST_OFFLOADED_ADAPTER_BYTES
        return set() if placement == "offload" and is_large else late

    # Placing.

    def _place(self, placement: str, group: Group, ahead: ResidentLoader | None) -> None:
        """Bring all the weights to the device, or those whose patches have changed if the rest are there."""
        check_files(self._patcher)
        stale = (self._stale or set()) if self.current else {slot.key for slot in self._slots}
        late, merge = self._late_keys(placement), partial(self._patches.merge, self._patcher)
        blocks = [[x for x in block if placement != "replicate" or x.key in late] for block in self._matrices]
        streamed = {slot.key for block in blocks for slot in block}
        is_loading = placement == "replicate" and not self.current
        apart = streamed | {slot.key for block in self._in_background for slot in block if is_loading}
        resident = [slot for slot in self._slots if slot.key not in apart]
        self._probes = []
        try:
            for slot in (slot for slot in resident if slot.key in stale):
                slot.bind(merge(slot, parts_of(slot.source).copy_to(group.device)))
                if len(slot.source.shape) == 2:
                    drop_pages(self._patcher)
            loader = None
            if is_loading:
                loader = ahead or ResidentLoader(
                    self._sources, group.device, partial(drop_pages, self._patcher)
                )
                loader.start()
                self._landing = None if streamed else Landing(self._matrices, loader, merge)
            if streamed and (self._stream is None or not (streamed - late).isdisjoint(stale)):
                early = set(filter(self._patches.may_change, streamed - late))
                self._stream = None  # Its memory is needed for the new one.
                self._stream = BlockStream(
                    blocks, early, late, placement, group, merge, self._after_block, loader
                )
            self._on_device = self._patches.with_adapters_on(group.device, self._resident_adapters(placement))
            self._set_up_layers(group.device)
            self._probes = [WriteProbe(resident)]
        except BaseException:
            self.evict()
            raise
        self.current, self._group, self._stale = placement, group, None
        release_host_memory()

    def _land(self, index: int) -> None:
        """Give a replicated block its matrices for good, if it still lacks them."""
        if self._landing and self._landing.land(index):
            self._probes.append(WriteProbe(self._matrices[index]))
            if self._landing.is_over:
                self._landing = None
                release_host_memory()

    def _after_block(self) -> None:
        drop_pages(self._patcher)
        release_host_memory()

    def _set_up_layers(self, device: torch.device) -> None:
        for name, layer in self._model.named_modules(prefix=comfy_weights.PREFIX):
            self._patches.set_up(layer, slots_of([(name, layer)]))
            comfy_weights.move_wrappers(layer, device)
            buffers = buffer_dict(layer)
            buffers.update({leaf: x.to(device) for leaf, x in buffers.items() if x is not None})

    # Hooks.

    @torch.compiler.disable
    def _enter(self, index: int, *_: object) -> None:
        self._land(index)
        if self._stream:
            self._stream.enter(index, partial(self._on_device.merge, self._patcher))
            if self._is_alone:  # There is no exchange to keep clear of.
                self._stream.prefetch(index + 1)

    @torch.compiler.disable
    def _prefetch(self, index: int, *_: object) -> None:
        if self._stream:
            self._stream.prefetch(index)

    @torch.compiler.disable
    def _leave(self, *_: object) -> None:
        if self._stream:
            self._stream.leave()
