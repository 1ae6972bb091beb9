"""Load the blocks that stay on the device in the background, so that a forward need not wait for them all."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from wan_sp.weights.parts import ParamRef
from wan_sp.weights.sources import Arrived, Sources, StoredWeight, tensors_in
from wan_sp.weights.upload import Upload, Uploader


class ResidentBlocks:
    """The blocks that have memory of their own on the device, whether or not their weights have arrived.

    Memory is allocated before a forward, never within it, where weights would fragment the activations'.
    """

    def __init__(self, sources: Sources, device: torch.device) -> None:
        self._sources, self._device, self._uploader = sources, device, Uploader(device)
        self._taken: dict[int, set[str]] = {}  # For each block, the keys of the weights that have arrived.
        self._coming: dict[int, tuple[list[StoredWeight], list[Tensor]]] = {}
        self._uploads: dict[int, Upload | None] = {}  # None stands for one that is over.

    @property
    def indices(self) -> Collection[int]:
        return self._taken.keys()

    @property
    def pending(self) -> Collection[int]:
        """The blocks with weights that have yet to be taken."""
        return self._coming.keys()

    def taken(self, index: int) -> list[ParamRef]:
        return [ref for ref in self._sources.blocks[index] if ref.key in self._taken.get(index, ())]

    def load(self, indices: Iterable[int]) -> None:
        """Allocate the weights that these blocks lack, and start to upload them in order."""
        for index in indices:
            block, taken = self._sources.blocks[index], self._taken.setdefault(index, set())
            if len(taken) < len(block) and index not in self._coming:
                stored = self._sources.stored(ref for ref in block if ref.key not in taken)
                self._coming[index] = stored, [x.empty_on(self._device) for x in tensors_in(stored)]
        for index in sorted(self._coming.keys() - self._uploads.keys()):
            stored, tensors = self._coming[index]
            sources = (x.source for x in tensors_in(stored))
            self._uploads[index] = self._uploader.start(list(zip(tensors, sources, strict=True)))
        self._uploader.close_when_done()

    def take(self, index: int) -> Arrived:
        """Hand over a pending block's new weights, merged, once the current stream may use them."""
        if index not in self._uploads:
            self.load([])
        # If a merge raises, the block is loaded again: those before it have overwritten their sources.
        upload, (stored, tensors) = self._uploads.pop(index), self._coming.pop(index)
        if upload:
            self._uploader.wait(upload)
        weights = self._sources.assemble(stored, tensors)
        self._taken[index] |= {ref.key for ref, _ in weights}
        if not self._coming:
            self.stop()
        return weights

    def drop(self, index: int, keys: Collection[str] | None = None) -> list[ParamRef]:
        """Forget a block, or some of its weights. Return those of them that had been taken."""
        self.stop()
        dropped = [ref for ref in self.taken(index) if keys is None or ref.key in keys]
        self._coming.pop(index, None)
        self._uploads.pop(index, None)
        self._taken[index] -= {ref.key for ref in dropped}
        if keys is None:
            del self._taken[index]
        return dropped

    def stop(self) -> None:
        """End the thread. An upload that is cancelled, or has failed, starts again when it is needed."""
        self._uploader.close()
        over = (index for index, x in self._uploads.items() if not (x and (x.cancelled() or x.exception())))
        self._uploads = dict.fromkeys(over)
