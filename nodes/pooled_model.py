"""A model's life in the workers, as ComfyUI leads it.

ComfyUI keeps a loader's result for as long as it likes, even after the settings have changed. So
that result owns no workers: it moves into a pool when it is used, and can be put out again.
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
from wan_sp.remote.proxy import StandIn
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.pool.future import polling
from wan_sp.sp_backend.pool.pool import Job, Pool

S = TypeVar("S", bound=StandIn)

_LINGER_SECONDS = 60.0
"""ComfyUI drops a model before it loads the one that was chosen in its place."""

_REMEDIES = "weight_placement 'offload' in the settings, an fp8 or GGUF model, more GPUs or a smaller video"


class Lodger(Generic[S]):
    _last_prompts: ClassVar[MutableMapping[Pool, str | None]] = weakref.WeakKeyDictionary()

    def __init__(self, kind: type[S], source: Source, devices: Sequence[torch.device], speeds: str) -> None:
        self.pool = Pool.shared(devices)
        self.pool.linger = _LINGER_SECONDS
        self._kind = kind
        self._source = source
        self._speeds = speeds
        self._stand_in: S | None = None

    @contextlib.contextmanager
    def serving(self, dtype: torch.dtype) -> Iterator[S]:
        """The stand-in, loaded in `dtype`. Within the block, Cancel ends any wait for the workers."""
        self._last_prompts[self.pool] = comfy_compat.prompt_id()
        with polling(comfy_compat.check_cancel), out_of_memory(_REMEDIES):
            stand_in = self._stand_in
            if stand_in is None or not stand_in.resident.is_open or dtype != self._source.dtype:
                stand_in = self._move_in(dtype)
            try:
                if stand_in.facts is None:
                    stand_in.wait_until_loaded()
                    stand_in.resident.change(model_runner.reserve, comfy_compat.reserved_bytes())
            except WanSPError:
                stand_in.resident.close()  # So that the next prompt tries again.
                raise
            yield stand_in

    def unload(self) -> None:
        """Free its memory on every device. The workers stay, and it comes back when it is used."""
        self._free(model_runner.unload)

    def empty_cache(self) -> None:
        """Free all but its weights."""
        self._free(model_runner.empty_cache)

    def _free(self, job: Job) -> None:
        """It never raises, not even at Cancel: ComfyUI's list of loaded models would be left broken."""
        if self._stand_in and self._stand_in.resident.is_open and self.pool.pids:
            with polling(_stop_if_cancelled), contextlib.suppress(WanSPError):  # Dead workers hold nothing.
                self._stand_in.resident.submit(job, local=True).result()

    def _move_in(self, dtype: torch.dtype) -> S:
        for pool, prompt in list(self._last_prompts.items()):
            if (
                prompt != comfy_compat.prompt_id()
            ):  # It is of earlier settings. One that is wanted starts again.
                pool.close()
        self._source = self._source._replace(dtype=dtype)
        self._stand_in = stand_in = self._kind.load(self.pool, self._source)
        stand_in.device_speeds, pool = self._speeds, self.pool

        def shares_the_pool(patcher: Any) -> bool:
            """Those make room for each other in the workers, which know how much is needed."""
            lodger = getattr(patcher, "lodger", None)
            return isinstance(lodger, Lodger) and lodger.pool is pool

        stand_in.neighbours = {x: [comfy_compat.LoadedModels(x, shares_the_pool)] for x in pool.devices}
        return stand_in


def _stop_if_cancelled() -> None:
    if comfy_compat.is_cancelled():
        raise WanSPError("The prompt was cancelled.")
