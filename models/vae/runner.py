"""One rank's side of the VAE: run the stock layers on a shard of the clip.

Called with no cache, the stock layers treat a shard as a whole video: they pad it with zeros and do
not resample time. While a shard runs, its padding is filled with what really lies there, time is
resampled, and the middle attention gets the other bands' keys. Nothing stays on the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock, patchify
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wan_sp.models.patching import wrap_convolution, wrap_forward
from wan_sp.models.vae import cpu_conv
from wan_sp.models.vae.geometry import Geometry, TemporalStage, frames_of, stages
from wan_sp.models.vae.static_frames import StaticFrames
from wan_sp.models.vae.stream import Task
from wan_sp.sp_backend.causal_conv import CausalCache, fetch, fill_halos
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.partition import spans
from wan_sp.sp_backend.torch_settings import output_dtype

ForwardFn = Callable[..., Tensor]


class VaeRunner:
    """Runs this rank's shards of one clip, and keeps the caches between them."""

    def __init__(
        self, vae: AutoencoderKLWan, geometry: Geometry, group: Group, memory: DeviceMemory | None
    ) -> None:
        self._memory = memory  # None once space has been made.
        self._vae = vae
        self._geometry = geometry
        self._group = group
        self._network = vae.encoder if geometry.encodes else vae.decoder
        self._stages = list(stages(self._network, geometry.source.rate))
        self._caches = {
            conv: CausalCache(conv.kernel_size[0] - 1, conv.stride[0])
            for stage in self._stages
            for conv in stage.convs
        }
        self._static_outputs: dict[nn.Module, Tensor] = {}
        self._on_cpu = cpu_conv.CpuConvolutions()

        # The current round.
        self._time_group = group  # The ranks that exchange caches: this one alone, unless split by "cache".
        self._latents: Sequence[range] = ()  # Of each rank of the time group, counted from the origin.
        self._bands: Sequence[range] = ()  # Of each rank that has rows. One, unless split by rows.
        self._static_frames = StaticFrames()

    @torch.no_grad()
    def run(self, task: Task) -> Tensor:
        """Return the network's output for this rank's shard of a round."""
        x, shard = task.x, task.shards[self._group.rank]
        dtype = output_dtype(x)
        if not shard.latents:
            return x.new_empty(task.shape, dtype=dtype)
        if self._memory:
            self._memory.evict_until(self._geometry.activation_bytes(x))
            self._memory = None
        team = task.shards if task.split == "cache" else [shard]
        self._time_group = self._group if task.split == "cache" else Group(self._group.device)
        self._latents = [range(p.latents.start - p.origin, p.latents.stop - p.origin) for p in team]
        self._bands = [p.rows for p in task.shards if p.rows] if task.split == "rows" else [shard.rows]
        self._static_frames = task.static_frames
        with self._adapted():
            if self._geometry.encodes:
                output = self._vae.quant_conv(self._network(patchify(x, self._geometry.patch)))
            else:
                output = self._network(self._vae.post_quant_conv(x), first_chunk=self._is_first)
        return output.to(dtype) if shard.kept else x.new_empty(task.shape, dtype=dtype)

    @property
    def _is_first(self) -> bool:
        return self._latents[self._time_group.rank].start == 0

    @contextmanager
    def _adapted(self) -> Iterator[None]:
        with ExitStack() as stack:
            reach = 0  # How many input frames the encoder sees back, up to here.
            for stage in self._stages:
                for conv in stage.convs:
                    stack.enter_context(wrap_convolution(conv, partial(self._causal, conv, stage)))
                if stage.mode and len(self._bands) > 1:
                    flat = stage.module.resample[1]
                    stack.enter_context(wrap_convolution(flat, partial(self._spatial, flat)))
                if stage.mode in ("upsample3d", "downsample3d"):
                    resample = self._upsample if stage.mode == "upsample3d" else self._downsample
                    stack.enter_context(wrap_forward(stage.module, partial(resample, stage)))
                if self._geometry.encodes:
                    reach += stage.context * self._geometry.source.rate // stage.rate
                    stack.enter_context(
                        wrap_forward(stage.module, partial(self._skip_if_static, stage, reach))
                    )
            if len(self._bands) > 1:
                for module in self._network.modules():
                    if isinstance(module, WanAttentionBlock):
                        stack.enter_context(wrap_forward(module, self._attend_to_whole_frame))
            yield

    # Each of these wraps a stock method, which it is given as `stock`.

    def _causal(
        self,
        conv: nn.Conv3d,
        stage: TemporalStage,
        stock: ForwardFn,
        padded: Tensor,
        weight: Tensor,
        bias: Tensor,
    ) -> Tensor:
        # Convolution kernels work channels-last, and the layers between them keep what they are given.
        padded = padded.contiguous(memory_format=torch.channels_last_3d)
        cache = self._caches[conv]
        if len(self._bands) > 1 and (halo := conv.kernel_size[1] // 2):
            fill_halos(padded[:, :, cache.context :], halo, halo, len(self._bands), self._group)
        owned = [frames_of(latents, stage.rate) for latents in self._latents]
        if stage.mode == "upsample3d":  # To this one, the clip begins at its second frame.
            owned = [range(max(0, frames.start - 1), max(0, frames.stop - 1)) for frames in owned]
        window = cache.fill(padded, owned, self._time_group)
        if window.shape[2] <= cache.context:
            return window.new_empty(len(window), conv.out_channels, 0, *window.shape[3:])
        if owned[self._time_group.rank] == range(1):  # All that the first frame sees before it is zeros.
            window, weight = window[:, :, -1:], weight[:, :, -1:]
        if cpu_conv.supports(window):
            return self._on_cpu.run(conv, window, weight, bias)
        return stock(window, weight, bias)

    def _spatial(self, conv: nn.Conv2d, stock: ForwardFn, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Run a resampler's 2D convolution with halos.

        An upsampler pads both sides, a downsampler only below.
        """
        rows, columns = int(conv.padding[0]), int(conv.padding[1])
        padded = F.pad(x, (0, 0, rows, rows)) if rows else x
        fill_halos(padded, rows, 1, len(self._bands), self._group)
        return F.conv2d(padded, weight, bias, conv.stride, (0, columns))

    def _upsample(self, stage: TemporalStage, stock: ForwardFn, x: Tensor, **cache: Any) -> Tensor:
        """Upsample in time: each frame becomes two, from the two halves of the channels.

        The first stays one.
        """
        first = int(self._is_first)
        pairs = stage.module.time_conv(x[:, :, first:]).unflatten(1, (2, -1))
        doubled = pairs.permute(0, 3, 1, 4, 5, 2).flatten(1, 2).movedim(-1, 1)  # Still channels-last.
        del pairs
        return stock(torch.cat([x[:, :, :1], doubled], dim=2) if first else doubled)

    def _downsample(self, stage: TemporalStage, stock: ForwardFn, x: Tensor, **cache: Any) -> Tensor:
        """Downsample in time: every second frame is convolved with the two before it.

        The first passes as it is.
        """
        x = stock(x)
        halved = stage.module.time_conv(F.pad(x, (0, 0, 0, 0, stage.context, 0)))
        if self._is_first:
            halved[:, :, 0] = x[:, :, 0]
        return halved

    def _skip_if_static(
        self, stage: TemporalStage, reach: int, stock: ForwardFn, x: Tensor, **cache: Any
    ) -> Tensor:
        if reach <= self._static_frames.reuse_depth:
            frames = x.shape[2] // (2 if stage.mode == "downsample3d" else 1)
            return self._static_outputs[stage.module].expand(-1, -1, frames, -1, -1)
        self._static_outputs.pop(stage.module, None)
        output = stock(x, **cache)
        if reach <= self._static_frames.cache_depth:
            self._static_outputs[stage.module] = output[:, :, -1:].clone()
        return output

    def _attend_to_whole_frame(self, stock: ForwardFn, x: Tensor) -> Tensor:
        idle = [0] * (self._group.size - len(self._bands))
        with _AllKeys(spans([len(band) * x.shape[-1] for band in self._bands] + idle), self._group):
            return stock(x)


class _AllKeys(TorchFunctionMode):
    """Lets this rank's queries attend to every rank's keys and values."""

    def __init__(self, tokens: Sequence[range], group: Group) -> None:
        super().__init__()
        self._held = tokens
        self._wanted = [range(tokens[-1].stop if own else 0) for own in tokens]
        self._group = group

    def __torch_function__(self, func: ForwardFn, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        if func is F.scaled_dot_product_attention:
            query, key, value = args
            args = (query, *fetch(torch.stack([key, value]), -2, self._held, self._wanted, self._group))
        return func(*args, **(kwargs or {}))
