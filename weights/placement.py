"""Place the weights of a model's blocks on one rank: replicated, sharded over the ranks, or in host memory.

The sources are kept, most often in a mapped file. So a model can leave its device at no cost, and come back
under any placement. One forward goes through these steps:

    _prepare        choose a placement, evict other models, claim the head start, start the uploads
    before_block    bind the block's weights: for good if it is resident, and else until `after_block`
    after_exchange  prefetch the next block's weights, now that the link is free
    after_block     unbind streamed weights
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.weights.files import MappedStateDict
from wan_sp.weights.head_start import HeadStart
from wan_sp.weights.parts import Block, ParamRef, tensors_of
from wan_sp.weights.pending import PendingBlocks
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
from wan_sp.weights.streaming import BlockStream, MergeSchedule


class Footprint(NamedTuple):
    """The sizes of a model's weights, in bytes. They are all that planning its memory needs."""

    blocks: Sequence[int]
    """Of each block, on the device."""
    source: int
    """Of all the blocks, in host memory."""
    others: Mapping[str, int]
    """Of what else the model keeps on the device, such as LoRAs, under each placement."""
    widths: tuple[int, int]
    """The model's width, and its feed-forward's."""
    elsewhere: int = 0
    """The part of `others` that has yet to come to the device, though the model is placed."""
    merged_values: int = 0
    """See `StreamingWork`."""

    def sizes(self, ranks: int) -> dict[str, int]:
        """Return the bytes that one of this many ranks holds under each placement."""
        return {each: size + self.others[each] for each, size in placement_bytes(self.blocks, ranks).items()}

    def work(self, tokens: int) -> StreamingWork:
        cover = len(self.blocks) * cover_flops(*self.widths, tokens)
        return StreamingWork(sum(self.blocks), self.source, cover, self.merged_values)


class WeightPlacement(ABC):
    """Owns the weights of one model's blocks on one rank.

    A host's adapter implements the abstract methods, calls `_prepare` before each forward, and has the three
    block hooks called. `wanted` is always a placement or "auto".
    """

    USES_INFERENCE_TENSORS: ClassVar[bool]
    """Whether weights are made in inference mode. They never depend on the mode of the caller."""

    def __init__(self, files: Sequence[MappedStateDict], memory: DeviceMemory) -> None:
        self.current: str | None = None
        self.memory = memory
        self._files = files
        self._holders = Group(memory.device)  # The ranks among which the weights were last placed.
        self._is_alone = True  # In the current forward.
        self._choice = PlacementChoice()
        self._pending: PendingBlocks | None = None
        self._stream: BlockStream | None = None
        self._head_start = HeadStart()
        self._successor: weakref.ref[WeightPlacement] | None = None

    # What a host supplies.

    @abstractmethod
    def footprint(self) -> Footprint:
        """Return the sizes of the weights as they are now."""

    @abstractmethod
    def _blocks(self, placement: str) -> Sequence[Block]:
        """Return the weights that this class is to move, for each block in the order in which they run."""

    @abstractmethod
    def _merge(self, ref: ParamRef, weight: Tensor) -> Tensor:
        """Turn a copy of a source on the device into the weight that its layer is to have."""

    @abstractmethod
    def _watch_resident(self, block: Block) -> None:
        """Start to look for writes to weights that have just been bound for good."""

    @abstractmethod
    def _release(self) -> None:
        """Take the weights that are on the device out of the layers."""

    def _merge_schedule(self, placement: str) -> MergeSchedule:
        return MergeSchedule()

    def _watch_streamed(self, block: Block) -> Callable[[], None] | None:
        """Start to look for writes to a streamed block. Return what is to run before it is unbound."""
        return None

    def _needs_placing(self) -> bool:
        """Whether `_place` is due, although the placement may be the current one."""
        return self.current is None

    def _after_sharding(self) -> None:
        """Free the host memory that a block took, now that this rank has its shard."""
        self._drop_pages()

    # Memory.

    @property
    def resident_bytes(self) -> int:
        if not self.current:
            return 0
        footprint = self.footprint()
        return footprint.sizes(self._holders.size)[self.current] - footprint.elsewhere

    def lacks(self, ranks: int, wanted: str, activations: int) -> bool:
        """Whether more free memory would let it run faster, or at all."""
        needed = self.footprint().sizes(ranks)[fastest_of(wanted)] + activations
        return needed > self.memory.free_bytes() + self.resident_bytes + self._head_start.resident_bytes

    def fits_cfg_parallel(
        self, group: Group, tokens: int, wanted: str, among_all: int, in_cfg_group: int
    ) -> bool:
        """Whether CFG parallel keeps the placement, given the activation bytes without it and with it."""
        footprint = self.footprint()
        needs = (footprint.sizes(group.size), among_all), (footprint.sizes(group.size // 2), in_cfg_group)
        return fits_cfg_parallel(wanted, candidates(footprint.work(tokens), group), *needs, self.memory)

    def evict(self) -> None:
        """Leave the device until the next forward."""
        self._head_start.evict()
        self._unplace()

    def stop_uploads(self) -> None:
        """End the thread that brings weights from host memory. The next forward goes on from there."""
        if self._pending:
            self._pending.close()
        if self._stream:
            self._stream.prefetcher.close()

    # Head starts.

    @property
    def is_cold(self) -> bool:
        """Whether it is neither placed nor on its way."""
        return not (self.current or self._head_start.has_begun)

    def start_early(self, budget: int, cached_bytes: int = 0) -> None:
        """Start to load a cold model in the background, while something else runs.

        Args:
            budget: The bytes of device memory that its first blocks may take. With 0 it only reads its files.
            cached_bytes: The size of other files that must stay in the system's cache.
        """
        self._head_start.read([file for stored in self._files for file in stored.states], cached_bytes)
        if budget:
            # Its own forward raises these errors again.
            with self._tensor_mode(), suppress(InputError, UnsupportedError):
                self._check_files()
                loader = self._new_loader(self._blocks("replicate"), self.memory.device)
                self._head_start.load(loader, budget, self.memory)

    def expect(self, successor: "WeightPlacement | None") -> None:
        """Name the model that runs after this one. The one named before loses its head start."""
        if (before := self.successor) and before is not successor:
            before._head_start.evict()
        self._successor = weakref.ref(successor) if successor else None

    @property
    def successor(self) -> "WeightPlacement | None":
        return self._successor() if self._successor else None

    def _start_successor(self, wanted: str, activations: int) -> None:
        """Give the next model the memory that forwards of this size leave. `wanted` is that model's."""
        if (successor := self.successor) and successor.is_cold:
            may_upload = self.current == fastest_of(wanted) == "replicate"
            budget = successor.memory.spare_bytes(activations) if may_upload else 0
            successor.start_early(budget, self.footprint().source if self.current == "offload" else 0)

    # Choosing and placing.

    def _prepare(
        self, group: Group, wanted: str, activations: int, tokens: int, may_overlap: Callable[[], bool]
    ) -> None:
        """Make the weights ready for a forward. It is a collective of `group`.

        End the preparations with `group.barrier()`: NCCL would time out on a rank that is still reading.

        Args:
            may_overlap: Says, once the weights are placed, whether the forward reads each only within its
                block, and so may begin while later blocks are still being loaded.
        """
        self._is_alone = group.size == 1
        if self.current == "shard" and self._holders.device_group is not group.device_group:
            self._unplace()
        footprint, placement = self.footprint(), wanted
        if wanted == "auto":
            sizes, work = footprint.sizes(group.size), footprint.work(tokens)
            placement = self._choice.choose(sizes, activations, work, self.current, group, self.memory)
        self._switch_to(placement, group, footprint, activations)
        if placement == "offload" or self._is_loading:
            self._check_files()
        overlaps = may_overlap()
        if self._stream:
            self._stream.begin(overlaps)
        if not overlaps:
            self._bind_all_pending()

    def _switch_to(self, placement: str, group: Group, footprint: Footprint, activations: int) -> None:
        """Make room for the weights and the activations, and place the weights. It is not a collective."""
        if placement != self.current:
            self._unplace()
        ahead, to_come = None, footprint.elsewhere
        if self.current is None:
            ahead = self._head_start.claim(
                tensors_of(self._blocks(placement)) if placement == "replicate" else None
            )
            to_come = footprint.sizes(group.size)[placement] - (ahead.resident_bytes if ahead else 0)
        self.memory.evict_until(to_come + activations, keep=self)
        if self._needs_placing():
            try:
                self._check_files()
                with self._tensor_mode():
                    self._place(placement, group, ahead)
            except BaseException:
                self.evict()
                raise
            self.current, self._holders = placement, group

    def _place(self, placement: str, group: Group, ahead: ResidentLoader | None) -> None:
        """Decide which blocks are resident and which are streamed, and start to load them.

        Nothing else here depends on that decision: the block hooks serve whichever of the two has a block.
        """
        blocks, schedule = self._blocks(placement), self._merge_schedule(placement)
        self._stream = None  # Its memory is needed for the new one.
        origin: str | ResidentLoader = placement
        if placement == "replicate":
            origin = ahead or self._new_loader(blocks, group.device)
            origin.start()
        if isinstance(origin, ResidentLoader) and not schedule.late:
            self._pending = PendingBlocks(blocks, origin, self._merge)
        else:
            self._stream = BlockStream(blocks, origin, group, self._merge, schedule, self._after_sharding)

    def _unplace(self) -> None:
        with self._tensor_mode():
            self._finish_transfers()
            self.current = self._pending = self._stream = None
            self._release()

    def _finish_transfers(self) -> None:
        self.stop_uploads()
        if self._stream:
            self._stream.finish()

    def _bind_pending(self, index: int) -> None:
        """Give a resident block its weights, if it still lacks them."""
        if (pending := self._pending) and index in pending.left:
            with self._tensor_mode():
                block = pending.bind(index)
                if not pending.left:
                    pending.close()
                    self._pending = None
                self._watch_resident(block)

    def _bind_all_pending(self) -> None:
        for index in self._pending.left if self._pending else ():
            self._bind_pending(index)

    @property
    def _shards(self) -> ShardedPrefetcher | None:
        prefetcher = self._stream and self._stream.prefetcher
        return prefetcher if isinstance(prefetcher, ShardedPrefetcher) else None

    @property
    def _is_loading(self) -> bool:
        """Whether some of the weights or shards that stay on the device have yet to be read."""
        return bool(self._pending or (self._shards and not self._shards.is_loaded))

    def _new_loader(self, blocks: Sequence[Block], device: torch.device) -> ResidentLoader:
        return ResidentLoader(tensors_of(blocks), device, self._drop_pages)

    def _check_files(self) -> None:
        for stored in self._files:
            stored.check_unchanged()

    def _drop_pages(self) -> None:
        for stored in self._files:
            stored.drop_pages()

    @contextmanager
    def _tensor_mode(self) -> Iterator[None]:
        with torch.inference_mode(self.USES_INFERENCE_TENSORS), torch.no_grad():
            yield

    # Block hooks. They ignore further arguments, so `partial(hook, index)` can be registered on a module.

    @torch.compiler.disable
    def before_block(self, index: int, *_: object) -> None:
        """Give a block its weights. Call it before any other hook reads them."""
        self._bind_pending(index)
        if self._stream:
            self._stream.bind(index, self._watch_streamed)
            if self._is_alone:  # There is no exchange to keep clear of.
                self._stream.prefetch(index + 1)

    @torch.compiler.disable
    def after_exchange(self, index: int, *_: object) -> None:
        """Start to bring the next block's weights. Call it once this block's self-attention is over."""
        if self._stream:
            self._stream.prefetch(index + 1)

    @torch.compiler.disable
    def after_block(self, index: int, *_: object) -> None:
        """Take streamed weights out of a block. Call it even if the block has raised."""
        if self._stream:
            self._stream.unbind()
