"""One rank's side of the VAE: run the steps on its shards of a clip."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from wan_sp.sp_backend.causal_conv import fetch
from wan_sp.sp_backend.devices import holds_data
from wan_sp.sp_backend.group import Group
from wan_sp.vae.network import Network
from wan_sp.vae.rows import RowPlan
from wan_sp.vae.schedule import SplitOptions
from wan_sp.vae.state import Activation, ClipState
from wan_sp.vae.stream import Stream, Task, bands_in

Prepare = Callable[[Tensor], Tensor]


class Piece(NamedTuple):
    """A part of the result, on the device of the rank that made it."""

    index: tuple[slice, ...]  # type: ignore[assignment]
    """Its place in the whole."""
    tensor: Tensor


def run_clip(
    network: Network,
    x: Tensor,
    group: Group,
    options: SplitOptions,
    *,
    dtype: torch.dtype,
    before_round: Callable[[], None] = lambda: None,
    prepare: Prepare | None = None,
) -> Iterator[Piece]:
    """Encode or decode a batch, one clip at a time, and yield this rank's pieces of the result.

    Every rank of the group calls this with the whole input, on the CPU or on its device. Their pieces cover
    the result once.

    Args:
        dtype: That of the arithmetic and the result.
        before_round: Called equally often on every rank, with no exchange in flight.
        prepare: An element-wise function for the input, applied on the device.
    """
    runner = VaeRunner(network, group, dtype, prepare)
    for number, clip in enumerate(x.split(1)):
        for tasks in Stream(network, options, group.speeds, x.shape[2]).push(clip):
            before_round()
            output = runner.run(task := tasks[group.rank])
            if task.frames:
                yield Piece((slice(number, number + 1), *task.place[1:]), output)


class VaeRunner:
    """Runs this rank's tasks, and keeps the caches between them."""

    def __init__(
        self, network: Network, group: Group, dtype: torch.dtype, prepare: Prepare | None = None
    ) -> None:
        self._network, self._group, self._dtype, self._prepare = network, group, dtype, prepare
        self._clip = ClipState(group.device, dtype)
        self._alone = self._clip.time_group
        self._saved: Activation | None = None  # One frame, of the deepest level that no longer changes.

    @torch.no_grad()
    def run(self, task: Task) -> Tensor:
        """Return the network's output for this rank's shard of a round."""
        shard = task.shards[self._group.rank]
        output = self._run_steps(task) if shard.latents else None
        if output is None or not shard.kept:
            return torch.empty(task.shape, dtype=self._dtype, device=self._group.device)
        return output

    def _run_steps(self, task: Task) -> Tensor:
        network, clip = self._network, self._clip
        team = task.shards if task.split == "cache" else [task.shards[self._group.rank]]
        clip.time_group = self._group if task.split == "cache" else self._alone
        clip.latents = [range(x.latents.start - x.origin, x.latents.stop - x.origin) for x in team]
        clip.is_image = network.latents_in(task.input_shape[2]) == 1
        bands, own = bands_in(task.split, task.shards, self._group.rank)
        plan = network.plan(task.input_shape[3], task.input_shape[4], bands)
        rows = plan.routes[own].made

        start, save = (network.level_within(depth) for depth in task.static_frames)
        a = self._resumed() if start else Activation(self._uploaded(task.x), rows[0], network.source.rate)
        if not save:
            self._saved = None
        for level, step in list(enumerate(network.steps))[start:]:
            if level in plan.exchanges:
                self._exchange(a, plan, level)
            step.run(a, rows[level + 1], clip)
            a.crop(rows[level + 1])
            if level + 1 == save:
                self._saved = Activation(a.value()[:, :, -1:].clone(), a.rows, a.rate)
        output = a.value()[:, : network.target.channels]
        return output.clone() if start == len(network.steps) else output

    def _resumed(self) -> Activation:
        """Return the saved frame, repeated for each of this shard's."""
        assert self._saved is not None
        frames = self._clip.frames(self._saved.rate)[self._clip.time_group.rank]
        return replace(self._saved, x=self._saved.x.expand(-1, -1, len(frames), -1, -1), forks=[])

    def _uploaded(self, x: Tensor) -> Tensor:
        device = self._group.device
        if x.is_cpu and device.type == "cuda" and holds_data(x):  # From pageable memory, the host would wait.
            x = torch.empty_like(x, pin_memory=True).copy_(x)
        x = x.to(device, non_blocking=x.is_cpu, copy=self._prepare is not None)
        return (self._prepare(x) if self._prepare else x).to(self._dtype)

    def _exchange(self, a: Activation, plan: RowPlan, level: int) -> None:
        """Fetch the overlap from the ranks that own it. A thin band's may reach past its neighbours."""
        held, wanted = [x.made[level] for x in plan.routes], [x.read[level] for x in plan.routes]
        pixels = fetch(a.value().movedim(1, -1), -3, held, wanted, self._group)
        a.set(pixels.contiguous().movedim(-1, 1), wanted[self._group.rank])
