"""`encode`, `decode` and streams on top of `wan_sp.vae`: checks, clamping, tiling and progress."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.utils.logging import is_progress_bar_enabled
from torch import Tensor, nn
from tqdm.auto import tqdm

from wan_sp.models.limits import check_video
from wan_sp.models.patching import upstream_decode, upstream_encode
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.partition import Speeds
from wan_sp.vae.network import Network
from wan_sp.vae.schedule import SplitOptions
from wan_sp.vae.stream import Stream, Task

Outputs = Callable[[], Sequence[Tensor]]
"""Waits for each rank's output of a round."""


class Ranks(Protocol):
    """The ranks that run one clip, round by round."""

    speeds: Speeds

    def start(self, tasks: Sequence[Task]) -> Outputs:
        """Start a round. Rounds are awaited in order."""

    def close(self) -> None:
        """Drop the clip's caches."""


class Frames(NamedTuple):
    """Some whole frames of the output."""

    numbers: range
    tensor: Tensor


class Codec(ABC):
    """Implements a VAE's `_encode` and `_decode`. Stock `encode` and `decode` stay, with their slicing."""

    def __init__(self, vae: AutoencoderKLWan, options: SplitOptions) -> None:
        self.vae = vae
        self.options = options
        self.progress: dict[str, Any] = {}  # Arguments for tqdm.
        self.memory: DeviceMemory | None = None  # To evict other models from, if the VAE is local.

    @abstractmethod
    def open(self, network: Network) -> Ranks:
        """Get the ranks ready for a new clip."""

    @abstractmethod
    def _network(self, encodes: bool) -> Network | None:
        """Return the network of the encoder or the decoder, or None to run the stock layers."""

    def encode(self, x: Tensor) -> Tensor:
        if (network := self._network(encodes=True)) is None:
            return upstream_encode(self.vae, x)
        self._check(network, x)
        if self._is_tiled(network, x):
            with closing(_Tiles(self, network.without_patches())) as tiles:
                return AutoencoderKLWan.tiled_encode(tiles, patchify(x, self.vae.config.patch_size or 1))
        return self._at_once(network, x)

    def decode(self, z: Tensor, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        if (network := self._network(encodes=False)) is None:
            return upstream_decode(self.vae, z, return_dict)
        self._check(network, z)
        if self._is_tiled(network, z):
            with closing(_Tiles(self, network.without_patches())) as tiles:
                return AutoencoderKLWan.tiled_decode(tiles, z, return_dict)
        video = self._at_once(network, z)
        return DecoderOutput(sample=video) if return_dict else (video,)

    def stream(self, encodes: bool, clip: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the output's frames in order, as they become ready."""
        if (network := self._network(encodes)) is None:
            yield from _stock_stream(self.vae, encodes, clip)
            return
        early: dict[int, Frames] = {}
        position = 0
        for part in self._frames(network, clip):
            early[part.numbers.start] = part
            while position in early:
                numbers, tensor = early.pop(position)
                position = numbers.stop
                yield tensor

    def _at_once(self, network: Network, x: Tensor) -> Tensor:
        if not x.shape[2]:
            raise InputError(f"There is nothing to {network.name}; pass at least one frame.")
        batch, _, total, height, width = network.output_shape(x.shape)
        if not network.encodes:  # A stream may be of any length, since it is never held whole.
            check_video(batch, total, height, width)
        settings = {"disable": not is_progress_bar_enabled(), **self.progress}
        settings |= {"desc": f"VAE {network.name}", "unit": "frame", "delay": 1.0, "total": total}
        with tqdm(**settings) as bar:
            return self._whole(network, x.detach(), bar)

    def _whole(self, network: Network, x: Tensor, bar: tqdm) -> Tensor:
        """Return the output for a whole clip, and count its frames on `bar`."""
        whole = None
        for numbers, tensor in self._frames(network, x):
            if whole is None:
                whole = tensor.new_empty(network.output_shape(x.shape))
            whole[:, :, numbers.start : numbers.stop] = tensor
            bar.update(len(numbers))
        assert whole is not None
        return whole

    def _frames(self, network: Network, clip: Tensor | Iterable[Tensor]) -> Iterator[Frames]:
        """Yield the output as it comes. Under "halo" it is not in order."""
        length = 0
        if isinstance(clip, Tensor):
            self._check(network, clip)
            length, clip = clip.shape[2], [clip]
        with closing(self.open(network)) as ranks:
            stream = Stream(network, self.options, ranks.speeds, length)
            for chunk in clip:
                self._check(network, chunk)
                for numbers, tensor in _run_rounds(stream.push(chunk.detach()), ranks):
                    yield Frames(numbers, clamped(network, tensor.contiguous()))

    def _check(self, network: Network, x: Tensor) -> None:
        """Refuse here what would otherwise raise on some ranks while the others wait."""
        network.check(x)
        check_video(1, 1, x.shape[3] * network.target.scale, x.shape[4] * network.target.scale)
        if x.dtype != self.vae.dtype and not (
            x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
        ):
            raise InputError(f"This VAE is {self.vae.dtype} but its input is {x.dtype}; use .to(vae.dtype).")

    def _is_tiled(self, network: Network, x: Tensor) -> bool:
        """Whether stock would tile this input."""
        vae = self.vae
        tile = (vae.tile_sample_min_height, vae.tile_sample_min_width)
        stride = 1 if network.encodes else vae.spatial_compression_ratio
        larger = any(size > side // stride for size, side in zip(x.shape[3:], tile, strict=True))
        if vae.use_tiling and larger:
            warnings.warn(
                "enable_tiling() blends tiles as in stock diffusers, so the result is approximate; "
                "without it, vae_split='rows' is exact and divides the memory among the ranks.",
                stacklevel=1,
            )
        return vae.use_tiling and larger


def clamped(network: Network, output: Tensor) -> Tensor:
    """Clamp a decoder's pixels in place, as stock does."""
    return output if network.encodes else output.clamp_(-1.0, 1.0)


@torch.no_grad()
def _stock_stream(vae: AutoencoderKLWan, encodes: bool, clip: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
    """Stream a clip through the stock layers, one latent frame at a time."""
    chunks, patch = [clip] if isinstance(clip, Tensor) else clip, vae.config.patch_size or 1
    frames = (frame for chunk in chunks for frame in chunk.unbind(2))
    cache, count, is_first = [None] * sum(isinstance(x, nn.Conv3d) for x in vae.modules()), 1, True
    while len(taken := list(islice(frames, count))) == count:
        x = torch.stack(taken, dim=2)
        if encodes:
            yield vae.quant_conv(vae.encoder(patchify(x, patch), feat_cache=cache, feat_idx=[0]))
        else:
            x = vae.decoder(vae.post_quant_conv(x), feat_cache=cache, feat_idx=[0], first_chunk=is_first)
            yield unpatchify(x, patch).clamp(-1.0, 1.0)
        count, is_first = 2 ** sum(vae.config.temperal_downsample) if encodes else 1, False


def _run_rounds(rounds: Iterable[Sequence[Task]], ranks: Ranks) -> Iterator[Frames]:
    running: deque[tuple[Sequence[Task], Outputs]] = deque()
    for tasks in rounds:
        running.append((tasks, ranks.start(tasks)))
        if len(running) > 1:  # Workers already have the next round while this one's result travels.
            yield from _joined(*running.popleft())
    while running:
        yield from _joined(*running.popleft())


def _joined(tasks: Sequence[Task], wait: Outputs) -> list[Frames]:
    parts = [Frames(task.frames, output) for task, output in zip(tasks, wait(), strict=True) if task.frames]
    if tasks[0].split == "rows":
        return [Frames(parts[0].numbers, torch.cat([part.tensor for part in parts], dim=3))]
    return parts


class _Tiles:
    """Acts as the VAE in the stock tiling loops, and runs each tile on all the ranks."""

    def __init__(self, codec: Codec, network: Network) -> None:
        self._codec = codec
        self._network = network
        self._open = ExitStack()
        self._tile: tuple[Stream, Ranks] | None = None
        self.encoder = self.decoder = self._run
        self.quant_conv = self.post_quant_conv = nn.Identity()  # The ranks apply them.
        self._enc_feat_map = self._feat_map = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codec.vae, name)

    def _run(self, x: Tensor, **cache: Any) -> Tensor:
        if self._tile is None:
            # Stock hands over one latent frame at a time, and only rows can divide that.
            options = SplitOptions("off" if self._codec.options.split == "off" else "rows")
            ranks = self._open.enter_context(closing(self._codec.open(self._network)))
            self._tile = Stream(self._network, options, ranks.speeds), ranks
        stream, ranks = self._tile
        (part,) = _run_rounds(stream.push(x.detach()), ranks)
        return part.tensor

    def close(self) -> None:
        self._open.close()
        self._tile = None

    clear_cache = close  # Stock calls this between tiles.
