"""The proxy for a VAE. The caller drives the stream, and each round is one call to the pool."""

from collections.abc import Callable, Sequence
from typing import Any

from diffusers import AutoencoderKLWan
from torch import Tensor

from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.patching import copy_conv_counts
from wan_sp.models.state import update_state
from wan_sp.models.uncompiled import VAE_WARNING, uncompiled
from wan_sp.models.vae.codec import Codec
from wan_sp.models.vae.geometry import Geometry
from wan_sp.models.vae.parallelize import codec_of
from wan_sp.models.vae.schedule import SplitOptions
from wan_sp.models.vae.stream import Ranks, Task
from wan_sp.remote import model_runner
from wan_sp.remote.call_settings import CallSettings
from wan_sp.remote.changes import check_unpatched
from wan_sp.remote.proxy import ModelProxy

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
            update_state(self, codec=_PoolCodec(self, layers, SplitOptions()))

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
        check_unpatched(self.stock)
        return codec_of(self).encode(x)

    @uncompiled(VAE_WARNING)
    def _decode(self, z: Tensor, return_dict: bool = True) -> Any:
        self._check_call(z)
        check_unpatched(self.stock)
        return codec_of(self).decode(z, return_dict)


class _PoolCodec(Codec):
    def open(self, geometry: Geometry) -> Ranks:
        return _PoolRanks(self.vae, geometry)


class _PoolRanks:
    """Runs the rounds of one clip in a pool. The convolution caches are the state of a `Session`."""

    def __init__(self, vae: VAEProxy, geometry: Geometry) -> None:
        handle = vae.handle
        self.speeds = vae.speeds
        self._vae = vae
        self._has_claimed = False
        self._geometry = geometry
        self._session = handle.pool.session()
        with self._session.resumed():
            handle.restore()

    def start(self, tasks: Sequence[Task]) -> Callable[[], Sequence[Tensor]]:
        if not self._has_claimed:
            self._has_claimed = True
            self._vae.claim_memory(self._geometry.activation_bytes(tasks[0].x))
        device = tasks[0].x.device
        call_settings = CallSettings.capture(device)
        results = self._session.submit_each(
            model_runner.run_vae_task,
            [(self._vae.handle.key, self._geometry, task, call_settings) for task in tasks],
        )
        return lambda: [output.to(device) for output in results.result()]

    def close(self) -> None:
        self._session.close()
