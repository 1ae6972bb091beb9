"""Parallelize a VAE over ranks that each hold it, and stream clips through any VAE."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from wan_sp.models.patching import override_vae_methods, restore_vae_methods, upstream_decode, upstream_encode
from wan_sp.models.state import state_of, update_state
from wan_sp.models.uncompiled import VAE_WARNING, uncompiled
from wan_sp.models.vae.codec import Codec, Outputs, Ranks
from wan_sp.models.vae.layers import describe
from wan_sp.sp_backend.collectives import all_to_all
from wan_sp.sp_backend.consistency import abort_on_error, check_same
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.torch_settings import output_dtype
from wan_sp.vae.network import Network
from wan_sp.vae.runner import VaeRunner
from wan_sp.vae.schedule import SplitOptions
from wan_sp.vae.stream import Task

VAE_ROUND = "VAE round"
"""The name of a round in a profile."""


def parallelize_vae(
    vae: AutoencoderKLWan, mesh: Mesh, split: str = "auto", halo_latents: int | None = None
) -> None:
    """Make `vae.encode` and `vae.decode` share their work among the ranks of `mesh.sp`, in place.

    Every rank passes the whole input and gets the whole output. Calling this again changes the mesh
    or the split.

    Args:
        split: "rows", "cache", "halo", "off" or "auto". All are exact by default.
        halo_latents: For "halo": how many earlier latent frames each rank runs again. Fewer than
            the default, the receptive field, make the result approximate.
    """
    _check_class(vae)
    mesh.check_open()
    codec = _MeshCodec(vae, mesh, SplitOptions(split, halo_latents))
    update_state(vae, codec=codec)
    override_vae_methods(vae, codec.encode, codec.decode)


def restore_vae(vae: AutoencoderKLWan) -> None:
    """Undo `parallelize_vae`."""
    update_state(vae, codec=None)
    restore_vae_methods(vae)


def stream_encode(vae: AutoencoderKLWan, video: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
    """Encode a video that comes in chunks of any length, and yield latent frames as they are ready.

    Joined along time, they equal the untiled `vae.encode(video).latent_dist.mode()`.
    """
    return (moments.chunk(2, dim=1)[0] for moments in _stream(codec_of(vae), True, video))


def stream_decode(vae: AutoencoderKLWan, latents: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
    """Decode latents that come in chunks of any length, and yield frames as they are ready.

    Joined along time, they equal the untiled `vae.decode(latents).sample`.
    """
    return _stream(codec_of(vae), False, latents)


def codec_of(vae: AutoencoderKLWan) -> Codec:
    """Return the codec that runs this VAE: on its mesh, in its pool, or else in this process alone."""
    _check_class(vae)
    return state_of(vae).codec or _MeshCodec(vae, Mesh.solo(vae.device), SplitOptions())


def _stream(codec: Codec, encodes: bool, clip: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
    apply_forward_hook(lambda vae: None)(codec.vae)  # Wakes an offloaded VAE, as `encode` does.
    yield from codec.stream(encodes, clip)


def _check_class(vae: object) -> None:
    if not isinstance(vae, AutoencoderKLWan):
        raise UnsupportedError(
            f"A {type(vae).__name__} cannot be split over ranks; pass an AutoencoderKLWan."
        )


class _MeshCodec(Codec):
    """Runs a VAE on a mesh. Changed layers, and inputs that need a gradient, take the stock path."""

    def __init__(self, vae: AutoencoderKLWan, mesh: Mesh, options: SplitOptions) -> None:
        super().__init__(vae, options)
        self._mesh = mesh
        if not mesh.sp.is_leader:
            self.progress["disable"] = True

    def open(self, network: Network) -> Ranks:
        self._mesh.check_open()
        return _MeshRanks(network, self.options, self._mesh.sp, self.memory)

    @uncompiled(VAE_WARNING)
    def encode(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and x.requires_grad:
            return upstream_encode(self.vae, x)
        with self._abort_on_error(), torch.no_grad():
            return super().encode(x)

    @uncompiled(VAE_WARNING)
    def decode(self, z: Tensor, return_dict: bool = True) -> Any:
        if torch.is_grad_enabled() and z.requires_grad:
            return upstream_decode(self.vae, z, return_dict)
        with self._abort_on_error(), torch.no_grad():
            return super().decode(z, return_dict)

    def stream(self, encodes: bool, clip: Tensor | Iterable[Tensor]) -> Iterator[Tensor]:
        with self._abort_on_error():
            yield from super().stream(encodes, clip)
            check_same("the end of the VAE's stream", {}, self._mesh.sp)

    def _network(self, encodes: bool) -> Network | None:
        """Return the VAE's network, or None if some rank has changed a layer."""
        network = None
        check_same(f"the VAE's {'encode' if encodes else 'decode'}", {}, self._mesh.sp)
        try:
            network = describe(self.vae, encodes)
        except UnsupportedError as change:
            warnings.warn(
                f"{change}, so each rank runs the whole VAE, as stock diffusers does.", stacklevel=1
            )
        return None if self._mesh.sp.any(network is None) else network

    def _abort_on_error(self) -> AbstractContextManager[None]:
        self._mesh.check_open()
        return abort_on_error(self._mesh.sp)

    def _check(self, network: Network, x: Tensor) -> None:
        settings = {
            name: value for name, value in vars(self.vae).items() if name.startswith(("use_", "tile_"))
        }
        settings |= {"shape": tuple(x.shape), "dtype": x.dtype, "the dtype of the result": output_dtype(x)}
        check_same(f"the VAE's {network.name}", settings | vars(self.options), self._mesh.sp)
        super()._check(network, x)


class _MeshRanks:
    """Runs rounds on a mesh: every rank runs its own task, and gathers the others' results."""

    def __init__(
        self, network: Network, options: SplitOptions, group: Group, memory: DeviceMemory | None
    ) -> None:
        self.speeds = group.speeds
        self._network, self._options, self._group, self._memory = network, options, group, memory
        self._runner: VaeRunner | None = None

    def start(self, tasks: Sequence[Task]) -> Outputs:
        return lambda: self._run(tasks)

    def close(self) -> None:
        self._runner = None

    def _run(self, tasks: Sequence[Task]) -> Sequence[Tensor]:
        task, recorder = tasks[self._group.rank], self._group.state.recorder
        if self._runner is None:
            dtype = output_dtype(task.x)
            if self._memory:
                size = self._network.activation_bytes(
                    task.input_shape, dtype.itemsize, self.speeds, self._options
                )
                self._memory.evict_until(len(task.x) * size)
            self._runner = VaeRunner(self._network, self._group, dtype)
        with recorder.working(VAE_ROUND) if recorder else nullcontext():
            output = self._runner.run(task)
        return all_to_all([output] * len(tasks), [task.shape for task in tasks], self._group)
