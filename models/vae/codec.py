"""`encode` and `decode` on top of streams: patches, clamping, tiling and progress."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from diffusers.models.autoencoders.vae import DecoderOutput
from diffusers.utils.logging import is_progress_bar_enabled
from torch import Tensor
from tqdm.auto import tqdm

from wan_sp.models.limits import check_video
from wan_sp.models.vae.geometry import Geometry, frames_of
from wan_sp.models.vae.schedule import SplitOptions
from wan_sp.models.vae.stream import OutputFrames, Ranks, Stream
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.memory import DeviceMemory


class Codec(ABC):
    """Implements a VAE's `_encode` and `_decode`. Stock `encode` and `decode` stay, with their slicing."""

    def __init__(self, vae: AutoencoderKLWan, layers: AutoencoderKLWan, options: SplitOptions) -> None:
        """`vae` holds the tiling settings. `layers` is read only for its structure."""
        self.vae = vae
        self.options = options
        self.progress: dict[str, Any] = {}  # Arguments for tqdm.
        self.memory: DeviceMemory | None = None  # To evict other models from, if the VAE is local.
        self.clamps = True  # ComfyUI blends its tiles first.
        self.encoder = Geometry.of(layers, encodes=True)
        self.decoder = Geometry.of(layers, encodes=False)

    @abstractmethod
    def open(self, geometry: Geometry) -> Ranks:
        """Get the ranks ready for a new clip."""

    def encode(self, x: Tensor) -> Tensor:
        self._check(self.encoder, x)
        if self._is_tiled(self.encoder, x):
            with closing(_Tiles(self, self.encoder.prefolded())) as tiles:
                return AutoencoderKLWan.tiled_encode(tiles, patchify(x, self.encoder.patch))
        return self._at_once(self.encoder, x)

    def decode(self, z: Tensor, return_dict: bool = True) -> DecoderOutput | tuple[Tensor]:
        self._check(self.decoder, z)
        if self._is_tiled(self.decoder, z):
            with closing(_Tiles(self, self.decoder)) as tiles:
                return AutoencoderKLWan.tiled_decode(tiles, z, return_dict)
        video = self._at_once(self.decoder, z)
        return DecoderOutput(sample=video) if return_dict else (video,)

    def stream(self, geometry: Geometry, clip: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the output's frames in order, as they become ready."""
        early: dict[int, OutputFrames] = {}
        position = 0
        for part in self._outputs(geometry, clip):
            early[part.frames.start] = part
            while position in early:
                frames, tensor = early.pop(position)
                position = frames.stop
                yield tensor

    def _at_once(self, geometry: Geometry, x: Tensor) -> Tensor:
        if not x.shape[2]:
            raise InputError(f"There is nothing to {geometry.name}; pass at least one frame.")
        total = len(frames_of(range(geometry.latents_in(x.shape[2])), geometry.target.rate))
        if not geometry.encodes:  # A stream may be of any length, since it is never held whole.
            check_video(
                len(x), total, *(size * geometry.target.scale * geometry.patch for size in x.shape[3:])
            )
        settings = {"disable": not is_progress_bar_enabled(), **self.progress}
        settings |= {"desc": f"VAE {geometry.name}", "unit": "frame", "delay": 1.0, "total": total}
        whole = None
        with tqdm(**settings) as bar:
            for frames, tensor in self._outputs(geometry, x):
                if whole is None:
                    whole = tensor.new_empty(*tensor.shape[:2], total, *tensor.shape[3:])
                whole[:, :, frames.start : frames.stop] = tensor
                bar.update(len(frames))
        assert whole is not None
        return whole

    def _outputs(self, geometry: Geometry, clip: Tensor | Iterable[Tensor]) -> Iterator[OutputFrames]:
        length = None
        if isinstance(clip, Tensor):
            self._check(geometry, clip)
            length, clip = geometry.latents_in(clip.shape[2]), [clip]
        with closing(self.open(geometry)) as ranks:
            stream = Stream(geometry, self.options, ranks, length)
            for chunk in clip:
                self._check(geometry, chunk)
                for frames, tensor in stream.push(chunk.detach()):
                    if not geometry.encodes:
                        tensor = unpatchify(tensor.contiguous(), geometry.patch)
                        tensor = tensor.clamp(-1.0, 1.0) if self.clamps else tensor
                    yield OutputFrames(frames, tensor)

    def _check(self, geometry: Geometry, x: Tensor) -> None:
        """Refuse here what would otherwise raise on some ranks while the others wait."""
        geometry.check(x)
        spatial_stride = 1 if geometry.encodes else geometry.target.scale * geometry.patch
        check_video(1, 1, x.shape[3] * spatial_stride, x.shape[4] * spatial_stride)
        if x.dtype != self.vae.dtype and not (
            x.is_floating_point() and torch.is_autocast_enabled(x.device.type)
        ):
            raise InputError(f"This VAE is {self.vae.dtype} but its input is {x.dtype}; use .to(vae.dtype).")

    def _is_tiled(self, geometry: Geometry, x: Tensor) -> bool:
        """Whether stock would tile this input."""
        vae = self.vae
        tile = (vae.tile_sample_min_height, vae.tile_sample_min_width)
        if geometry.encodes:
            larger = any(size > side for size, side in zip(x.shape[3:], tile, strict=True))
        else:
            spatial_stride = vae.spatial_compression_ratio
            larger = any(size > side // spatial_stride for size, side in zip(x.shape[3:], tile, strict=True))
        if vae.use_tiling and larger:
            warnings.warn(
                "enable_tiling() blends tiles as in stock diffusers, so the result is approximate; "
                "without it, vae_split='rows' is exact and divides the memory among the ranks.",
                stacklevel=1,
            )
        return vae.use_tiling and larger


class _Tiles:
    """Acts as the VAE in the stock tiling loops, and runs each tile on all the ranks."""

    def __init__(self, codec: Codec, geometry: Geometry) -> None:
        self._codec = codec
        self._geometry = geometry
        self._open = ExitStack()
        self._stream: Stream | None = None
        self.encoder = self.decoder = self._run
        self.quant_conv = self.post_quant_conv = torch.nn.Identity()  # The ranks apply them.
        self._enc_feat_map = self._feat_map = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codec.vae, name)

    def _run(self, x: Tensor, **cache: Any) -> Tensor:
        if self._stream is None:
            # Stock hands over one latent frame at a time, and only rows can divide that.
            options = SplitOptions("off" if self._codec.options.split == "off" else "rows")
            ranks = self._open.enter_context(closing(self._codec.open(self._geometry)))
            self._stream = Stream(self._geometry, options, ranks, None)
        (part,) = self._stream.push(x.detach())
        return part.tensor

    def close(self) -> None:
        self._open.close()
        self._stream = None

    clear_cache = close  # Stock calls this between tiles.
