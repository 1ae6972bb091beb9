"""A VAE's weights on one rank: in shared memory, and on the device for as long as nothing evicts them."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wan_sp.nodes.protocol import VAETensor
from wan_sp.sp_backend.memory import HEADROOM_BYTES, DeviceMemory
from wan_sp.sp_backend.torch_internals import buffer_dict, parameter_dict
from wan_sp.weights.upload import Upload, Uploader


class VAEWeights:
    """An `Evictable`. Off the device, the layers hold views of the shared memory."""

    def __init__(self, tensors: Sequence[VAETensor], sources: Sequence[Tensor], memory: DeviceMemory) -> None:
        parts = iter(sources)
        self._all = [(tensor, [next(parts) for _ in range(tensor.assembler.length)]) for tensor in tensors]
        self._size = sum(x.nbytes for x in sources)
        self._memory, self._uploader = memory, Uploader(memory.device)
        self._uploads: list[Upload] = []
        self.evict()
        memory.evictables.add(self)

    @property
    def missing_bytes(self) -> int:
        return self._size - self.resident_bytes

    def evict(self) -> None:
        self._uploader.close()
        self._uploads, self._missing, self.resident_bytes = [], deque(self._all), 0
        for tensor, sources in self._all:
            _bind(tensor, sources)

    def leaves_room_for(self, activations: int) -> bool:
        """Whether the weights and so many more bytes would fit, if all this worker's other models left."""
        return self._memory.reclaimable_bytes() >= self._size + activations

    def make_room(self, activations: int) -> None:
        self._memory.evict_until(self.missing_bytes + activations, keep=self)

    def get_head_start(self) -> None:
        """Start to load into the memory that no forward has taken. What torch has cached, one has."""
        memory = self._memory
        spare = memory.free_bytes()
        if memory.device.type == "cuda":
            spare -= torch.cuda.memory_reserved(memory.device) - torch.cuda.memory_allocated(memory.device)
        self._start_loading(spare - HEADROOM_BYTES)

    def _start_loading(self, budget: int) -> None:
        """Start to copy, in the background, as many of the missing weights as fit in `budget` bytes."""
        device, copies = self._memory.device, list[tuple[Tensor, Tensor]]()
        while self._missing and (size := sum(x.nbytes for x in self._missing[0][1])) <= budget:
            tensor, sources = self._missing[0]
            targets = (
                sources if device.type == "cpu" else [torch.empty_like(x, device=device) for x in sources]
            )
            copies += [pair for pair in zip(targets, sources, strict=True) if pair[0] is not pair[1]]
            _bind(tensor, targets)
            self._missing.popleft()
            self.resident_bytes, budget = self.resident_bytes + size, budget - size
        if copies:
            self._uploads.append(self._uploader.start(copies))
            self._uploader.close_when_done()

    def load(self, activations: int) -> None:
        """Make room for a call, and have the current stream wait until all the weights are on the device."""
        self.make_room(activations)
        self._start_loading(self.missing_bytes)
        while self._uploads:
            self._uploader.wait(self._uploads.pop())


def _bind(tensor: VAETensor, parts: Sequence[Tensor]) -> None:
    x = tensor.assembler.join(parts)
    if tensor.is_buffer:
        buffer_dict(tensor.layer)[tensor.leaf] = x
    else:
        parameter_dict(tensor.layer)[tensor.leaf] = nn.Parameter(x, False) if type(x) is Tensor else x
