"""The proxy for a VAE. A whole clip is one call to the pool; a stream is one call for each round.

Frames and latents cross through shared memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor
from tqdm.auto import tqdm

from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.patching import copy_conv_counts
from wan_sp.models.state import update_state
from wan_sp.models.uncompiled import VAE_WARNING, uncompiled
from wan_sp.models.vae.codec import Codec, Outputs, Ranks
from wan_sp.models.vae.layers import describe
from wan_sp.models.vae.parallelize import codec_of
from wan_sp.remote import model_runner
from wan_sp.remote.call_settings import CallSettings
from wan_sp.remote.changes import check_unpatched
from wan_sp.remote.proxy import ModelProxy
from wan_sp.sp_backend.pool.future import polling
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor
from wan_sp.sp_backend.torch_settings import output_dtype
from wan_sp.vae.network import Network
from wan_sp.vae.schedule import SplitOptions
from wan_sp.vae.stream import Task

_KEPT = (
    "encode decode enable_tiling disable_tiling enable_slicing disable_slicing blend_h blend_v clear_cache"
)
_TILING = (
    "use_slicing use_tiling tile_sample_min_height tile_sample_min_width "
    "tile_sample_stride_height tile_sample_stride_width"
)


class VAEProxy(ModelProxy, AutoencoderKLWan, kept=frozenset(_KEPT.split())):
    stock = AutoencoderKLWan
    local_attributes = ModelProxy.local_attributes | frozenset(_TILING.split())

    def _update_info(self, info: model_runner.ModelInfo) -> None:
        is_new = self.info is None
        super()._update_info(info)
        if is_new:
            layers = skeleton(self.stock, info.config)
            self._copy_attributes(layers)
            copy_conv_counts(layers, self)
            update_state(self, codec=_PoolCodec(self, layers.eval()))

    def _copy_settings(self, model: AutoencoderKLWan) -> None:
        super()._copy_settings(model)
        self._copy_attributes(model)

    def _copy_attributes(self, model: AutoencoderKLWan) -> None:
        """Copy the tiling and slicing settings, and the sizes that scripts read."""
        for name, value in vars(model).items():
            if not name.startswith("_") and name != "training" and isinstance(value, (int, float, list)):
                object.__setattr__(self, name, value)

    @uncompiled(VAE_WARNING)
    def _encode(self, x: Tensor) -> Tensor:
        self._check_call(x)
        return codec_of(self).encode(x)

    @uncompiled(VAE_WARNING)
    def _decode(self, z: Tensor, return_dict: bool = True) -> Any:
        self._check_call(z)
        return codec_of(self).decode(z, return_dict)


class _PoolCodec(Codec):
    def __init__(self, vae: VAEProxy, layers: AutoencoderKLWan) -> None:
        """`layers` is read only for its structure."""
        super().__init__(vae, SplitOptions())
        self._layers = layers

    def open(self, network: Network) -> Ranks:
        return _PoolRanks(self.vae, network, self.options)

    def _network(self, encodes: bool) -> Network:
        check_unpatched(self.vae.stock)
        return describe(self._layers, encodes)

    def _whole(self, network: Network, x: Tensor, bar: tqdm) -> Tensor:
        vae, dtype = self.vae, output_dtype(x)
        speeds = vae.speeds
        vae.handle.restore()
        vae.claim_memory(size := network.activation_bytes(x.shape, dtype.itemsize, speeds, self.options))
        clip = model_runner.VaeClip(network.encodes, True, size, CallSettings.capture(x.device))
        out, done = (
            SharedTensor(network.output_shape(x.shape), dtype),
            SharedTensor.of(torch.zeros(len(speeds), dtype=torch.int64, device="cpu")),
        )
        call = vae.handle.submit(
            model_runner.run_vae_clip, clip, self.options, speeds, SharedTensor.of(x), out, done
        )
        out.prefault()

        def show_progress() -> None:
            bar.update(int(done.tensor.sum()) * out.shape[2] // out.shape.numel() - bar.n)

        with polling(show_progress):
            call.result()
        show_progress()
        return out.tensor.to(x.device)


class _PoolRanks:
    """Runs the rounds of one clip in a pool. The convolution caches are the state of a `Session`."""

    def __init__(self, vae: VAEProxy, network: Network, options: SplitOptions) -> None:
        handle = vae.handle
        self.speeds = vae.speeds
        self._vae, self._network, self._options = vae, network, options
        self._size = 0  # Of the activations, once they are claimed.
        self._session = handle.pool.session()
        with self._session.resumed():
            handle.restore()

    def start(self, tasks: Sequence[Task]) -> Outputs:
        network, x = self._network, tasks[0].x
        dtype, device = output_dtype(x), x.device
        if not self._size:
            size = network.activation_bytes(tasks[0].input_shape, dtype.itemsize, self.speeds, self._options)
            self._size = len(x) * size
            self._vae.claim_memory(self._size)
        clip = model_runner.VaeClip(
            network.encodes, network.has_patches, self._size, CallSettings.capture(device)
        )
        outs = [SharedTensor(task.shape, dtype) for task in tasks]
        call = self._session.submit_each(
            model_runner.run_vae_task,
            [
                (self._vae.handle.key, clip, task._replace(x=x.new_empty(0)), SharedTensor.of(task.x), out)
                for task, out in zip(tasks, outs, strict=True)
            ],
        )

        def wait() -> list[Tensor]:
            call.result()
            return [out.tensor.to(device) for out in outs]

        return wait

    def close(self) -> None:
        self._session.close()
