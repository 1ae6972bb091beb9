"""Place the weights of a model's blocks on one rank: some resident, and the others streamed in each forward.

"replicate" and "offload" are the two ends of that. Under "shard" the streamed blocks come from the other
ranks. The sources are kept, most often in a mapped file, so any block can leave the device at no cost. One
forward goes through these steps:

    _prepare        divide the blocks, take memory from other models, start to load the resident ones
    before_block    bind the block's weights: for good if it is resident, and else until `after_block`
    after_exchange  prefetch the next streamed block, now that the link is free
    after_block     unbind streamed weights
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import ActivationPeaks, DeviceMemory, can_cache, release_host_memory
from wan_sp.weights.division import Division, Footprint, slot_bytes, streaming_order
from wan_sp.weights.files import MappedStateDict
from wan_sp.weights.parts import Block, ParamRef, bind_block
from wan_sp.weights.placement_choice import Demand, PlacementChoice, Run, fastest_of, fits_cfg_parallel
from wan_sp.weights.resident import ResidentBlocks
from wan_sp.weights.sources import Arrived, MergeSchedule, Sources
from wan_sp.weights.streaming import BlockStream


def stays_mapped(device: torch.device, size: int) -> bool:
    """Whether a rank keeps the pages of a file that it has read, which are the system's cache of it.

    A new LoRA reads them again, and so does a block that has had to leave. Mapping them anew is slower than
    the GPU's work on them. A CPU rank's copy is in host memory already.
    """
    return device.type != "cpu" and can_cache(size)


class _Placed:
    """What a model has while it is placed."""

    def __init__(self, sources: Sources, device: torch.device, division: Division) -> None:
        self.sources, self.division = sources, division
        self.resident, self.stream = ResidentBlocks(sources, device), BlockStream(sources, device)
        self.encoded: dict[str, Tensor] = {}
        """The resident weights whose merges are late."""
        self.has_run = False
        """Whether it has made a forward with the merges as they are now."""

    def held_bytes(self, blocks: Sequence[int]) -> int:
        size = sum(blocks[index] for index in self.resident.indices)
        if shards := self.stream.shards:
            size += sum(blocks[index] for index in shards.indices) // shards.group.size
        return size + slot_bytes(blocks) * self.stream.has_slots


class WeightPlacement(ABC):
    """Owns the weights of one model's blocks on one rank.

    A host's adapter implements the abstract methods, calls `_prepare` before each forward and `end_forward`
    after it, and has the three block hooks called. `wanted` is always a placement or "auto".
    """

    USES_INFERENCE_TENSORS: ClassVar[bool]
    """Whether weights are made in inference mode. They never depend on the mode of the caller."""

    def __init__(self, files: Sequence[MappedStateDict], memory: DeviceMemory) -> None:
        self.memory, self.last_forward = memory, 0
        self._files, self._stays_mapped = files, False
        self._placed: _Placed | None = None
        self._stale: set[str] | None = None  # The keys to merge again, if the merges have changed.
        self._choice, self._peaks = PlacementChoice(), ActivationPeaks()
        self._runs = [0, 0]  # How many forwards it has made in a row: the time before, and this time.
        self._blocks_run: set[int] = set()  # In the current forward.
        self._waits_for_exchange = False
        self._on_unbind: list[Callable[[], None]] = []  # The last runs first.

    # What a host supplies.

    @abstractmethod
    def footprint(self) -> Footprint:
        """Return the sizes of the weights as they are now."""

    @abstractmethod
    def _blocks(self) -> Sequence[Block]:
        """Return the weights that this class is to move, for each block in the order in which they run."""

    @abstractmethod
    def _set_up(self, device: torch.device, stale: Collection[str] | None) -> None:
        """Ready all but the blocks' weights: for the first time, or after these keys' merges have changed."""

    @abstractmethod
    def _watch_resident(self, index: int, refs: Block) -> None:
        """Start to look for writes to a block's weights that are bound for good."""

    @abstractmethod
    def _take_out(self, index: int, refs: Block) -> None:
        """Put placeholders in place of some of a block's weights that were bound for good."""

    @abstractmethod
    def _release(self) -> None:
        """Take all the weights that are on the device out of the layers."""

    def _merge(self, ref: ParamRef, weight: Tensor) -> Tensor:
        """Turn a copy of a source on the device into the weight that its layer is to have."""
        return weight

    def _merge_schedule(self) -> MergeSchedule:
        return MergeSchedule()

    def _watch_streamed(self, refs: Block) -> Callable[[], None] | None:
        """Start to look for writes to a streamed block. Return what is to run before it is unbound."""
        return None

    def _matches_sources(self) -> bool:
        """Whether a resident block that left would come back as it is."""
        return True

    # Memory.

    @property
    def division(self) -> Division | None:
        """That of the last forward, or None if the model is not placed."""
        return self._placed.division if self._placed else None

    @property
    def current(self) -> str | None:
        return self._placed.division.placement if self._placed else None

    @property
    def is_whole(self) -> bool:
        """Whether every block's weights are on the device."""
        if (placed := self._placed) is None or placed.resident.pending:
            return False
        return all(len(placed.resident.taken(n)) == len(x) for n, x in enumerate(placed.sources.blocks))

    @property
    def resident_bytes(self) -> int:
        if self._placed is None:
            return 0
        footprint = self.footprint()
        return self._placed.held_bytes(footprint.blocks) + footprint.others - footprint.elsewhere

    def lacks(self, ranks: int, wanted: str, demand: Demand) -> bool:
        """Whether more free memory would let it run faster, or at all."""
        size = self.footprint().sizes(ranks)[fastest_of(wanted)]
        if size + demand.activations > self.memory.free_bytes() + self.resident_bytes:
            return True
        return wanted == "auto" and size > demand.share * (
            self.memory.reclaimable_bytes() - demand.activations
        )

    def fits(self, ranks: int, wanted: str, demand: Demand) -> bool:
        """Whether it could run at all among this many ranks, if the device's other models made way."""
        size = self.footprint().sizes(ranks)["offload" if wanted == "auto" else wanted]
        return size + demand.activations <= self.memory.reclaimable_bytes()

    def fits_cfg_parallel(self, group: Group, wanted: str, among_all: Demand, in_cfg_group: int) -> bool:
        """Whether CFG parallel, with activations of `in_cfg_group` bytes, keeps the placement."""
        return fits_cfg_parallel(wanted, self.footprint(), among_all, in_cfg_group, group, self.memory)

    def give_up(self, size: int) -> None:
        """Free at least this many bytes between forwards: slots, then blocks, then shards, or else all."""
        if (placed := self._placed) is None:
            return
        blocks = self.footprint().blocks
        most, order = placed.held_bytes(blocks) - size, streaming_order(len(blocks))[:-1]
        with self._tensor_mode():
            self._finish_transfers()
            placed.stream.free_slots()
            if placed.held_bytes(blocks) > most and self._matches_sources():
                for index in order:
                    if index in placed.resident.indices and placed.held_bytes(blocks) > most:
                        self._drop(placed, index)
                for index in order:
                    if placed.stream.shards and placed.held_bytes(blocks) > most:
                        placed.stream.shards.drop(index)
        if placed.held_bytes(blocks) > most:
            self.evict()

    def evict(self) -> None:
        """Leave the device until the next forward."""
        self._choice = PlacementChoice()
        self._unplace()

    # A forward.

    def _prepare(
        self,
        group: Group,
        wanted: str,
        demand: Demand,
        may_overlap: Callable[[], bool],
        inputs: Hashable = None,
    ) -> None:
        """Make the weights ready for a forward. It is a collective of `group`.

        End the preparations with `group.barrier()`: NCCL would time out on a rank that is still reading.

        Args:
            may_overlap: Says whether the forward reads each weight only within its block, and so may begin
                while later blocks are still being loaded.
            inputs: See `ActivationPeaks.bytes_for`.
        """
        footprint = self.footprint()
        demand = demand._replace(activations=self._peaks.bytes_for(demand.activations, inputs))
        if self.last_forward != self.memory.forwards and self._runs[1]:  # Another model has run since.
            self._runs = [self._runs[1], 0]
        if wanted == "auto":
            run = Run(max(self._runs[0], self._runs[1] + 1), self.is_whole, may_overlap)
            division = self._choice.choose(footprint, demand, group, self.memory, run)
        else:
            division = Division.explicit(wanted, len(footprint.blocks))
        placed = self._switch_to(division, group, footprint, demand.activations)
        stream, is_loading = placed.stream, bool(placed.resident.pending)
        if stream.shards:
            stream.shards.agree()
        if is_loading or not all(map(stream.is_gathered, stream.indices)):
            self._check_files()
        # Copies wait for a forward in which the link has no more than the streamed blocks to carry.
        stream.keeps_copies = (
            placed.has_run and not (is_loading or stream.shards) and self._may_copy(placed, footprint)
        )
        self._waits_for_exchange = group.size > 1 and wanted == "offload"
        if is_loading and not may_overlap():
            self._bind_all_pending()
        self._blocks_run.clear()
        self._peaks.begin(self.memory.device)

    def end_forward(self) -> None:
        """Count the forward, and end the threads that bring weights. The next goes on from there."""
        if (placed := self._placed) and self._blocks_run:
            self.last_forward = self.memory.forwards = self.memory.forwards + 1
            self._runs[1] += 1
            placed.has_run = True
            if len(self._blocks_run) == placed.division.blocks:
                self._peaks.end(self.memory.device)
        self._blocks_run.clear()
        if placed:
            placed.resident.stop()
            placed.stream.stop()

    def _switch_to(self, division: Division, group: Group, footprint: Footprint, activations: int) -> _Placed:
        """Make room for the weights and the activations, and place the weights. It is not a collective."""
        streamed, sharded_over = division.streamed, group if division.placement == "shard" else None
        if (
            self._placed
            and set(streamed) & set(self._placed.resident.indices)
            and not self._matches_sources()
        ):
            self._unplace()
        try:
            with self._tensor_mode():
                self._finish_transfers()
                if self._placed:
                    self._keep_only(self._placed, streamed, sharded_over)
                held = self._placed.held_bytes(footprint.blocks) if self._placed else 0
                to_come = division.held_bytes(footprint.blocks, group.size) - held
                others = footprint.elsewhere if self._placed else footprint.others
                self.memory.make_room(to_come + others + activations, keep=self)
                if to_come > 0 or self._stale is not None:
                    torch.cuda.empty_cache()  # Or weights would split the pieces that activations need.
                placed = self._place(division, group.device)
                placed.resident.load(sorted(set(range(division.blocks)).difference(streamed)))
                placed.stream.allocate(streamed, sharded_over)
        except BaseException:
            self.evict()
            raise
        return placed

    def _load_now(self, division: Division, group: Group) -> None:
        """Place weights that need no merge, and wait for them. It is not a collective."""
        placed = self._switch_to(division, group, self.footprint(), activations=0)
        self._bind_all_pending()
        if shards := placed.stream.shards:
            with self._tensor_mode():
                for index in placed.stream.indices:
                    shards.keep(index, placed.sources.stored(placed.sources.blocks[index]))
                    self._drop_pages()

    def _keep_only(self, placed: _Placed, streamed: Sequence[int], sharded_over: Group | None) -> None:
        """Free the blocks, shards and slots that a new division has no use for."""
        for index in set(streamed).intersection(placed.resident.indices):
            self._drop(placed, index)
        if shards := placed.stream.shards:
            if sharded_over is None or sharded_over.device_group is not shards.group.device_group:
                placed.stream.shards = None
            for index in set(shards.indices).difference(streamed):
                shards.drop(index)
        if not streamed:
            placed.stream.free_slots()

    def _place(self, division: Division, device: torch.device) -> _Placed:
        """Set the model up if it is new to the device, and forget the weights whose merges have changed."""
        placed, stale = self._placed, self._stale
        if placed is None or stale is not None:
            self._check_files()
            self._stays_mapped = stays_mapped(device, self.footprint().source)
            if placed is None:
                stale = None
                placed = self._placed = _Placed(Sources(self._blocks(), self._merge), device, division)
            placed.sources.schedule, placed.has_run = self._merge_schedule(), False
            self._forget(placed, set(stale or ()).difference(placed.sources.schedule.late))
            self._set_up(device, stale)
        placed.division, self._stale = division, None
        return placed

    def _forget(self, placed: _Placed, keys: set[str]) -> None:
        sources, shards = placed.sources, placed.stream.shards
        sources.copies = {key: x for key, x in sources.copies.items() if key not in keys}
        for index, block in enumerate(sources.blocks):
            if any(ref.key in keys for ref in block):
                if index in placed.resident.indices:
                    self._drop(placed, index, keys)
                if shards:
                    shards.layouts.pop(index, None)

    def _drop(self, placed: _Placed, index: int, keys: Collection[str] | None = None) -> None:
        refs = placed.resident.drop(index, keys)
        self._take_out(index, [ref for ref in refs if placed.encoded.pop(ref.key, None) is None])

    def _may_copy(self, placed: _Placed, footprint: Footprint) -> bool:
        """Whether the host has room for every rank's merged copies of the streamed blocks, and the file."""
        sources = placed.sources
        lacking = set(sources.schedule.costly).difference(sources.copies)
        blocks = (n for n in placed.stream.indices if any(ref.key in lacking for ref in sources.blocks[n]))
        size = sum(footprint.blocks[index] for index in blocks)
        return size > 0 and can_cache(self.memory.num_ranks * size + footprint.source)

    def _unplace(self) -> None:
        with self._tensor_mode():
            self._finish_transfers()
            self._placed = None
            self._release()

    def _finish_transfers(self) -> None:
        self._unbind()
        if self._placed:
            self._placed.stream.finish()

    def _bind_pending(self, placed: _Placed, index: int) -> None:
        """Give a resident block the weights that it still lacks."""
        late = placed.sources.schedule.late
        with self._tensor_mode():
            for ref, x in placed.resident.take(index):
                if ref.key in late:
                    placed.encoded[ref.key] = x
                else:
                    ref.bind(nn.Parameter(x, ref.bound.requires_grad) if type(x) is Tensor else x)
            self._watch_resident(index, [ref for ref in placed.resident.taken(index) if ref.key not in late])
        self._drop_pages()
        if not placed.resident.pending:
            release_host_memory()  # Merging may have taken some.

    def _bind_all_pending(self) -> None:
        if placed := self._placed:
            for index in sorted(placed.resident.pending):
                self._bind_pending(placed, index)

    def _lend(self, sources: Sources, arrived: Arrived) -> None:
        """Bind weights until `_unbind`, after their late merges."""
        refs = [ref for ref, _ in arrived]
        weights = [sources.merge(ref, x) if ref.key in sources.schedule.late else x for ref, x in arrived]
        self._on_unbind.append(partial(bind_block, refs, [ref.bound for ref in refs]))
        bind_block(refs, weights)
        if check := self._watch_streamed(refs):
            self._on_unbind.append(check)

    def _unbind(self) -> None:
        while self._on_unbind:
            self._on_unbind.pop()()

    def _check_files(self) -> None:
        for stored in self._files:
            stored.check_unchanged()

    def _drop_pages(self) -> None:
        if not self._stays_mapped:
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
        if (placed := self._placed) is None:
            return
        self._unbind()
        self._blocks_run.add(index)
        stream, block = placed.stream, placed.sources.blocks[index]
        if index in placed.resident.pending:
            self._bind_pending(placed, index)
        if index in stream.indices:
            is_being_sharded = stream.shards is not None and index not in stream.shards.layouts
            with self._tensor_mode():
                arrived = stream.take(index)
            if is_being_sharded:
                self._drop_pages()
        else:
            arrived = [(x, placed.encoded[x.key]) for x in block if x.key in placed.encoded]
        # An upload that only this block can hide needs all of its time.
        if index + 1 in stream.indices and not (self._waits_for_exchange or stream.is_gathered(index + 1)):
            stream.prefetch(index + 1)
        if arrived:
            self._lend(placed.sources, arrived)

    @torch.compiler.disable
    def after_exchange(self, index: int, *_: object) -> None:
        """Start to bring the next streamed block. Call it once this block's self-attention is over."""
        if self._placed:
            stream = self._placed.stream
            following = next((each for each in stream.indices if each > index), None)
            # A gather that left sooner would hold up the next block's exchange.
            if following is not None and (following == index + 1 or not stream.is_gathered(following)):
                stream.prefetch(following)

    @torch.compiler.disable
    def after_block(self, index: int, *_: object) -> None:
        """Take streamed weights out of a block. Call it even if the block has raised."""
        self._unbind()
