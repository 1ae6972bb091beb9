"""The stand-in for a VAE. The caller drives the stream, and each round is one call to the pool."""

from collections.abc import Callable, Sequence
from typing import Any

from diffusers import AutoencoderKLWan
from torch import Tensor

from wan_sp.models.loading.checkpoint import skeleton
from wan_sp.models.patching import copy_conv_counts
from wan_sp.models.state import update_state
from wan_sp.models.torch_settings import Ambient
from wan_sp.models.vae.codec import Coder
from wan_sp.models.vae.geometry import Geometry
from wan_sp.models.vae.parallelize import coder_of
from wan_sp.models.vae.schedule import SplitOptions
from wan_sp.models.vae.stream import Ranks, Task
from wan_sp.remote import model_runner
from wan_sp.remote.proxy import StandIn

_KEPT = (
    "encode decode enable_tiling disable_tiling enable_slicing disable_slicing blend_h blend_v clear_cache"
)


class VAEStandIn(StandIn, AutoencoderKLWan, kept=frozenset(_KEPT.split())):
    stock = AutoencoderKLWan

    def _learn(self, facts: model_runner.Facts) -> None:
        is_new = self.facts is None
        super()._learn(facts)
        if is_new:
            layers = skeleton(self.stock, facts.config)
            self._copy_attributes(layers)
            copy_conv_counts(layers, self)
            update_state(self, codec=_PoolCoder(self, layers, SplitOptions()))

    def _copy_settings(self, model: AutoencoderKLWan) -> None:
        super()._copy_settings(model)
        self._copy_attributes(model)

    def _copy_attributes(self, model: AutoencoderKLWan) -> None:
        """The tiling and slicing settings, and the sizes that scripts read."""
        for name, value in vars(model).items():
            if not name.startswith("_") and isinstance(value, (int, float, list)):
                setattr(self, name, value)

    def _encode(self, x: Tensor) -> Tensor:
        self._check_call(x)
        return coder_of(self).encode(x)

    def _decode(self, z: Tensor, return_dict: bool = True) -> Any:
        self._check_call(z)
        return coder_of(self).decode(z, return_dict)


class _PoolCoder(Coder):
    def open(self, geometry: Geometry) -> Ranks:
        return _PoolRanks(self.vae, geometry)


class _PoolRanks:
    """The caches of a clip are the state of a generation."""

    def __init__(self, vae: VAEStandIn, geometry: Geometry) -> None:
        resident = vae.resident
        resident.check_open()
        self.speeds = vae.speeds
        self._vae = vae
        self._has_claimed = False
        self._geometry = geometry
        self._generation = resident.pool.generation()

    def start(self, tasks: Sequence[Task]) -> Callable[[], Sequence[Tensor]]:
        if not self._has_claimed:
            self._has_claimed = True
            self._vae.claim_room(self._geometry.activation_bytes(tasks[0].x))
        device = tasks[0].x.device
        ambient = Ambient.capture(device)
        results = self._generation.submit_each(
            model_runner.run_vae_task,
            [(self._vae.resident.key, self._geometry, task, ambient) for task in tasks],
        )
        return lambda: [output.to(device) for output in results.result()]

    def close(self) -> None:
        self._generation.close()
