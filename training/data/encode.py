"""Encode a clip that only the leader of a group has read. Each peer is sent only its own shards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from PIL import Image
from torch import Tensor

from wan_sp.models.vae.latents import normalize
from wan_sp.models.vae.layers import describe
from wan_sp.sp_backend.collectives import all_to_all
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.group import Group
from wan_sp.vae.runner import VaeRunner
from wan_sp.vae.schedule import SplitOptions
from wan_sp.vae.stream import Stream, Task

_WHITE = 255
"""Pixels travel as whole numbers from -255 to 255. Bytes could not hold the mid grey of a condition."""


def as_video(frames: Sequence[Image.Image], length: int = 0) -> Tensor:
    """Stack frames as (1, 3, frames, rows, columns) in host memory, padded with grey to `length`."""
    video = torch.zeros(
        1, 3, max(length, len(frames)), *frames[0].size[::-1], dtype=torch.int16, device="cpu"
    )
    for index, frame in enumerate(frames):
        video[0, :, index] = torch.from_numpy(2 * np.asarray(frame, np.int16) - _WHITE).movedim(2, 0)
    return video


@dataclass
class ClipEncoder:
    vae: AutoencoderKLWan
    group: Group
    split: str

    def __post_init__(self) -> None:
        self._network = describe(self.vae, encodes=True)
        self._runner: VaeRunner | None = None

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """Encode on the leader, while the others `serve`.

        Return the normalized mean, unbatched, on the CPU.
        """
        stream = Stream(self._network, SplitOptions(self.split), self.group.speeds, video.shape[2])
        shape = self._network.output_shape(video.shape)
        moments = torch.empty(shape, dtype=self.vae.dtype, device=self.group.device)
        for tasks in stream.push(video):
            outlines = [task._replace(x=torch.empty_like(task.x, device="meta")) for task in tasks]
            outputs = self._run(self.group.broadcast_object(outlines), [task.x for task in tasks])
            for task, output in zip(tasks, outputs, strict=True):
                moments[task.place] = output
        self._run(self.group.broadcast_object(()), ())
        return normalize(self.vae, moments.chunk(2, dim=1)[0])[0].cpu()

    @torch.no_grad()
    def serve(self) -> None:
        """Run the leader's rounds on another rank, until it calls `stop_peers`."""
        while (tasks := self.group.broadcast_object(None)) is not None:
            self._run(tasks, ())

    def stop_peers(self) -> None:
        self.group.broadcast_object(None)

    @contextmanager
    def between_clips(self) -> Iterator[None]:
        """Release the peers if the leader fails in this block, such as at reading or storing a clip."""
        try:
            yield
        except WanSPError:
            self.stop_peers()
            raise

    def _run(self, tasks: Sequence[Task], shards: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run a round, or with no tasks, end the clip. Only the leader has shards, and gets results."""
        if not tasks:
            self._runner = None
            return ()
        group, own, others = self.group, tasks[self.group.rank], self.group.size - 1
        self._runner = self._runner or VaeRunner(self._network, group, self.vae.dtype)
        nothing = torch.empty(0, dtype=own.x.dtype, device=group.device)
        sent = [shard.to(group.device) for shard in shards] or [nothing] * group.size
        x = all_to_all(sent, [own.x.shape, *[(0,)] * others], group)[0]
        output = self._runner.run(own._replace(x=x.to(self.vae.dtype) / _WHITE))
        shapes = [task.shape if group.is_leader else (0,) for task in tasks]
        return all_to_all([output, *[output.new_empty(0)] * others], shapes, group)
