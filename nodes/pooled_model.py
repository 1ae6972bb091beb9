"""Load a model into the workers when ComfyUI uses it, and unload it when ComfyUI asks.

ComfyUI keeps a loader's result for as long as it likes, even after the settings have changed. So that result
owns no workers: it is loaded into a pool when it is used, and can be dropped again.
"""

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch

from wan_sp.models.oom import out_of_memory
from wan_sp.models.source import Source
from wan_sp.nodes import comfy_compat
from wan_sp.remote import model_runner
from wan_sp.remote.proxy import ModelProxy
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.pool.future import polling
from wan_sp.sp_backend.pool.pool import Job, Pool

S = TypeVar("S", bound=ModelProxy)

_IDLE_TIMEOUT = 60.0
"""Seconds for which empty workers stay. ComfyUI drops a model before it loads its replacement."""

_REMEDIES = "weight_placement 'offload' in the settings, an fp8 or GGUF model, more GPUs or a smaller video"


class PooledModel(Generic[S]):
    """A model's source, and its proxy while it is loaded in a pool."""

    _last_prompts: ClassVar[MutableMapping[Pool, str | None]] = weakref.WeakKeyDictionary()

    def __init__(
        self, proxy_cls: type[S], source: Source, devices: Sequence[torch.device], speeds: str
    ) -> None:
        self.pool = Pool.shared(devices)
        self.pool.idle_timeout = _IDLE_TIMEOUT
        self._proxy_cls = proxy_cls
        self._source = source
        self._speeds = speeds
        self._proxy: S | None = None

    @contextlib.contextmanager
    def acquire(self, dtype: torch.dtype) -> Iterator[S]:
        """Yield the proxy, loaded in `dtype`. Within the block, Cancel ends any wait for the workers."""
        self._last_prompts[self.pool] = comfy_compat.prompt_id()
        with polling(comfy_compat.check_cancel), out_of_memory(_REMEDIES):
            proxy = self._proxy
            if proxy is None or not proxy.handle.is_open or dtype != self._source.dtype:
                proxy = self._load(dtype)
            try:
                if proxy.info is None:
                    proxy.wait_until_loaded()
                    proxy.handle.change(model_runner.reserve, comfy_compat.reserved_bytes())
                proxy.handle.restore()
            except WanSPError:
                proxy.handle.close()  # So that the next prompt tries again.
                raise
            yield proxy

    def unload(self) -> None:
        """Free its memory on every device. The workers stay, and it comes back when it is used."""
        self._free(model_runner.unload)

    def empty_cache(self) -> None:
        """Free all but its weights."""
        self._free(model_runner.empty_cache)

    def _free(self, job: Job) -> None:
        """Run a job that frees memory.

        It never raises, which would corrupt ComfyUI's list of loaded models.
        """
        if self._proxy and self._proxy.handle.is_held:
            with polling(_stop_if_cancelled), contextlib.suppress(WanSPError):  # Dead workers hold nothing.
                self._proxy.handle.submit(job, local=True).result()

    def _load(self, dtype: torch.dtype) -> S:
        for pool, prompt in list(self._last_prompts.items()):
            # A pool that this prompt has not used is from earlier settings. If wanted, it starts again.
            if prompt != comfy_compat.prompt_id():
                pool.close()
        self._source = self._source._replace(dtype=dtype)
        self._proxy = proxy = self._proxy_cls.load(self.pool, self._source)
        proxy.device_speeds, pool = self._speeds, self.pool

        def shares_the_pool(patcher: Any) -> bool:
            """Whether a model is in the same workers, which evict among their own models."""
            pooled_model = getattr(patcher, "pooled_model", None)
            return isinstance(pooled_model, PooledModel) and pooled_model.pool is pool

        proxy.local_models = {x: [comfy_compat.LoadedModels(x, shares_the_pool)] for x in pool.devices}
        return proxy


def _stop_if_cancelled() -> None:
    if comfy_compat.is_cancelled():
        raise WanSPError("The prompt was cancelled.")
