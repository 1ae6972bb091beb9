"""Load the blocks that stay on the device in the background, so that a forward need not wait for them all."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from wan_sp.weights.prefetch import BlockWeights
from wan_sp.weights.upload import Upload, Uploader


class ResidentLoader:
    """Brings each block to the device once, in order.

    Memory is allocated before a forward, never within it, where weights would fragment the activations'.
    `after_reading` is called whenever sources are done with.
    """

    def __init__(
        self, blocks: Sequence[BlockWeights], device: torch.device, after_reading: Callable[[], None]
    ) -> None:
        self._blocks, self._device, self._after_reading = dict(enumerate(blocks)), device, after_reading
        self._uploader = Uploader(device)
        self._tensors: dict[int, list[Tensor]] = {}
        self._uploads: dict[int, Upload] = {}
        self._arrived: set[int] = set()

    @property
    def left(self) -> list[int]:
        """The blocks that have not been popped."""
        return list(self._blocks)

    @property
    def resident_bytes(self) -> int:
        return sum(x.nbytes for block in self._tensors.values() for x in block)

    def is_for(self, blocks: Sequence[BlockWeights]) -> bool:
        """Whether it loads these very sources, in these dtypes."""
        return _identify(self._blocks.values()) == _identify(blocks)

    def start(self, max_bytes: float = float("inf")) -> None:
        """Start to load the blocks that are not on their way, as far as they fit in this many bytes."""
        wanted = []
        for index, block in self._blocks.items():
            if (max_bytes := max_bytes - sum(x.size for x in block)) < 0:
                break
            if index not in self._tensors:
                empty = (torch.empty(x.source.shape, dtype=x.dtype, device=self._device) for x in block)
                self._tensors[index] = list(empty)
            if index not in self._arrived and index not in self._uploads:
                wanted.append(index)
        for index in wanted:
            sources = (x.source for x in self._blocks[index])
            self._uploads[index] = self._uploader.start(list(zip(self._tensors[index], sources, strict=True)))
        self._uploader.close_when_done()

    def take(self, index: int) -> list[Tensor]:
        """Return a block's weights, once the current stream may use them."""
        if index not in self._arrived:
            if index not in self._uploads:
                self.start()
            self._uploader.wait(self._uploads.pop(index))
            self._arrived.add(index)
            self._after_reading()
        return self._tensors[index]

    def forget(self, index: int) -> None:
        """Drop a block that has been taken for good."""
        del self._blocks[index], self._tensors[index]

    def prefetch(self, index: int) -> None:
        """Do nothing: all blocks are started at once."""

    def wait(self) -> None:
        """Do nothing: a block is awaited when it is taken."""

    def close(self) -> None:
        """Stop loading. A block that is cancelled, or has failed, is started again when it is taken."""
        self._uploader.close()
        uploads, self._uploads = self._uploads, {}
        self._arrived |= {index for index, x in uploads.items() if not (x.cancelled() or x.exception())}
        if uploads:
            self._after_reading()


def _identify(blocks: Iterable[BlockWeights]) -> object:
    """Describe sources by the memory that they view, since taking a weight apart makes new tensors."""
    return [[(x.data_ptr(), x.shape, x.stride(), x.dtype, dtype) for x, dtype in block] for block in blocks]
