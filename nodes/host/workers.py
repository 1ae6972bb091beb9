"""Use and free a pool's workers as ComfyUI expects: with Cancel, its errors, and its list of models."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, MutableMapping, Sequence

import torch

from wan_sp.models.oom import out_of_memory
from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.host.gpus import summary_of
from wan_sp.nodes.host.status import Status
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.hidden_gpus import is_hidden
from wan_sp.sp_backend.memory import Evictable
from wan_sp.sp_backend.pool.future import polling
from wan_sp.sp_backend.pool.pool import Job, Pool, RemoteHandle
from wan_sp.sp_backend.pool.worker import nothing

IDLE_SECONDS = 60.0
"""For how long empty workers stay. ComfyUI drops a model before it loads its replacement."""

_REMEDIES = "weight_placement 'offload' in the settings, an fp8 or GGUF model, more GPUs or a smaller video"
_last_prompts: MutableMapping[Pool, str | None] = weakref.WeakKeyDictionary()


def pool_on(devices: Sequence[torch.device]) -> Pool:
    pool = Pool.shared(devices)
    pool.idle_timeout = IDLE_SECONDS
    return pool


@contextlib.contextmanager
def serving(pool: Pool) -> Iterator[None]:
    """Wrap the running prompt's use of a pool. Within the block, Cancel ends any wait for the workers."""
    _last_prompts[pool] = comfy_server.prompt_id()
    with polling(comfy_server.check_cancel), out_of_memory(_REMEDIES):
        yield


@contextlib.contextmanager
def starting(pool: Pool, status: Status) -> Iterator[None]:
    """Wait for the pool's workers, starting them if need be, and keep them for the block."""
    is_new = not pool.pids
    _close_earlier_pools()
    if is_new:
        status.say(f"Starting a worker on each of {summary_of(pool.devices)}...")
    with contextlib.closing(RemoteHandle(pool, nothing)) as anchor:
        if is_new:
            anchor.restore()
        yield


def _close_earlier_pools() -> None:
    """End the pools that this prompt has not used, which are from earlier settings. They can start again."""
    for pool, prompt in list(_last_prompts.items()):
        if prompt != comfy_server.prompt_id():
            pool.close()


def comfyuis_models(pool: Pool) -> Mapping[torch.device, Sequence[Evictable]]:
    """Return ComfyUI's models on each device, but for those in these workers, which evict among their own."""
    return {
        device: [comfy_memory.LoadedModels(device, lambda patcher: getattr(patcher, "pool", None) is pool)]
        for device in pool.devices
        if not is_hidden(device)
    }


def free(handle: RemoteHandle, job: Job, *args: object) -> None:
    """Run a job that frees memory. It never raises, which would corrupt ComfyUI's list of loaded models."""
    if handle.is_held:
        with polling(_stop_if_cancelled), contextlib.suppress(WanSPError):  # Dead workers hold nothing.
            handle.submit(job, *args, local=True).result()


def _stop_if_cancelled() -> None:
    if comfy_server.is_cancelled():
        raise WanSPError("The prompt was cancelled.")
