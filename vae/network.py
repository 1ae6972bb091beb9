"""An encoder or decoder as a list of steps, with its rates, sizes and receptive field."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.partition import Speeds
from wan_sp.vae.rows import Level, RowPlan, plan_rows
from wan_sp.vae.schedule import SplitOptions, bands_of, choose_split
from wan_sp.vae.state import frames_of
from wan_sp.vae.steps import (
    MAX_KEPT_WEIGHT,
    Attention,
    Filter,
    Fork,
    Join,
    JoinAveraged,
    Patchify,
    Step,
    Unpatchify,
    Upsample,
)

_COPIES_ALIVE = 4
"""The most copies of a step's frames that are alive at once: shortcuts, input, norm and padded input."""


class Side(NamedTuple):
    """The shape of a network's input or output, relative to the latents."""

    channels: int
    rate: int
    """Frames for each latent frame."""
    scale: int
    """Rows for each latent row, and columns likewise."""


class Network:
    """A VAE's encoder or decoder. A *level* is a place before, between or after its steps."""

    def __init__(self, steps: Sequence[Step], encodes: bool, mean_only: bool = False) -> None:
        """An encoder gives the mean and the log-variance of the latents, unless `mean_only`."""
        self.steps, self.encodes = steps, encodes
        self.name = "encode" if encodes else "decode"
        filters = [step for step in steps if isinstance(step, Filter)]
        pace, zoom = math.prod(step.pace for step in steps), math.prod(step.zoom for step in steps)
        inputs = filters[0].weight.shape[1] // (steps[0].side ** 2 if isinstance(steps[0], Patchify) else 1)
        outputs = len(filters[-1].weight) // (steps[-1].side ** 2 if isinstance(steps[-1], Unpatchify) else 1)
        if encodes:
            self.source = Side(inputs, int(1 / pace), int(1 / zoom))
            self.target = Side(outputs // 2 if mean_only else outputs, 1, 1)
        else:
            self.source, self.target = Side(inputs, 1, 1), Side(outputs, int(pace), int(zoom))
        self.rates = [self.source.rate]
        """Frames for each latent frame, at each level."""
        for step in steps:
            self.rates.append(int(self.rates[-1] * step.pace))
        depths = accumulate((isinstance(x, Fork) - isinstance(x, Join) for x in steps), initial=0)
        self._joints = [level for level, depth in enumerate(depths) if not depth]  # No shortcut spans them.
        seen = (
            step.context * self.source.rate // rate for step, rate in zip(steps, self.rates, strict=False)
        )
        self._reach = list(accumulate(seen, initial=0))
        self._plans: dict[object, RowPlan] = {}

    @property
    def has_patches(self) -> bool:
        return any(isinstance(step, Patchify | Unpatchify) for step in self.steps)

    def without_patches(self) -> "Network":
        """Return the network for pixels that are folded into patches, as stock tiling has them."""
        return Network([x for x in self.steps if not isinstance(x, Patchify | Unpatchify)], self.encodes)

    @property
    def receptive_field(self) -> int:
        """How many earlier latent frames can change one, found by following a frame backwards."""
        late = 10_000
        frame = frames_of(range(late, late + 1), self.target.rate).start
        for step in reversed(self.steps):
            frame = math.ceil(frame / step.pace) - step.context
        return late - frame // self.source.rate

    def level_within(self, depth: int) -> int:
        """Return the encoder's deepest level that sees back at most `depth` input frames, or else 0."""
        return max((level for level in self._joints if self._reach[level] <= depth), default=0)

    def latents_in(self, frames: int) -> int:
        """How many latent frames this many input frames complete."""
        return (frames - 1) // self.source.rate + 1

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        batch, _, frames, *size = shape
        length = len(frames_of(range(self.latents_in(frames)), self.target.rate))
        return (
            batch,
            self.target.channels,
            length,
            *(x // self.source.scale * self.target.scale for x in size),
        )

    def plan(self, height: int, width: int, bands: tuple[range, ...]) -> RowPlan:
        """Return the plan for an input of this size, whose latent rows are split into these bands."""
        if (key := (height, width, bands)) not in self._plans:
            levels = [Level(self.source.rate, height, width)]
            for step, rate in zip(self.steps, self.rates[1:], strict=True):
                levels.append(Level(rate, *(int(size * step.zoom) for size in levels[-1][1:])))
            self._plans[key] = plan_rows(self.steps, levels, bands, self._stage_starts())
        return self._plans[key]

    def _stage_starts(self) -> list[int]:
        """Return the levels at which an exchange may pay: after each resampling, and before attention."""
        starts = {level for level, step in enumerate(self.steps) if isinstance(step, Attention)}
        for level, step in enumerate(self.steps):
            if isinstance(step, Filter) and step.zoom != 1:
                later = (x for x in self._joints if x > level and self.steps[x].pace == 1)
                starts.add(next(later))
        return sorted(starts.intersection(self._joints))

    def activation_bytes(
        self, shape: Sequence[int], itemsize: int, speeds: Speeds, options: SplitOptions
    ) -> int:
        """Estimate what the busiest rank needs for one clip of a batch, beside the layers' own weights.

        The `shape` of a stream's input has 0 frames.
        """
        latents, (height, width) = self.latents_in(shape[2]), shape[3:]
        rows, split = height // self.source.scale, options.split
        split = choose_split(latents or None, rows, speeds)[0] if split == "auto" else split
        plan = self.plan(height, width, bands_of(rows, speeds) if split == "rows" else (range(rows),))
        route = max(plan.routes, key=lambda route: route.products)
        kept = working = 0
        for step, level, read in zip(self.steps, plan.levels, route.read, strict=False):
            if isinstance(step, Filter):
                frame = step.weight.shape[1] * len(read) * level.width
                frames, context = (level.rate, step.context) if latents != 1 else (1, 0)
                weight = step.weight.numel() * (2 if isinstance(step, Upsample) else 1)
                kept += context * frame + (0 if step.context and weight > MAX_KEPT_WEIGHT else weight)
                working = max(working, (_COPIES_ALIVE * frames + context) * frame + weight)
        return (kept + working) * itemsize + HEADROOM_BYTES

    def check(self, x: Tensor) -> None:
        channels, _, stride = self.source
        if x.ndim != 5 or x.shape[1] != channels or not x.shape[0]:
            raise InputError(
                f"This VAE {self.name}s tensors of shape (batch, {channels}, frames, height, width), "
                f"not {tuple(x.shape)}; check the order of the axes, and that the VAE suits the model."
            )
        # Wan 2.1 drops the pixels that fill no whole latent cell. Wan 2.2's shortcuts cannot.
        needs_whole_cells = any(isinstance(step, Patchify | JoinAveraged) for step in self.steps)
        if any(size < stride or (needs_whole_cells and size % stride) for size in x.shape[3:]):
            raise InputError(
                f"This VAE cannot {self.name} a height and width of {x.shape[3]} and {x.shape[4]}; "
                f"use multiples of {stride}."
            )
