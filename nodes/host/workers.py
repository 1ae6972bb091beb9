"""Use and free a pool's workers as ComfyUI expects: with Cancel, its errors, and its list of models."""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence

import torch

from wan_sp.nodes.comfy import flags as comfy_flags
from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.host.gpus import summary_of
from wan_sp.nodes.host.status import Status
from wan_sp.nodes.protocol import prepare_worker
from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.hidden_gpus import is_hidden
from wan_sp.sp_backend.memory import Evictable
from wan_sp.sp_backend.out_of_memory import out_of_memory
from wan_sp.sp_backend.pool.future import polling
from wan_sp.sp_backend.pool.pool import Job, Pool, RemoteHandle

IDLE_SECONDS = 60.0
"""For how long empty workers stay. ComfyUI drops a model before it loads its replacement."""

_REMEDIES = "weight_placement 'offload' in the settings, an fp8 or GGUF model, more GPUs or a smaller video"
_last_prompts: MutableMapping[Pool, str | None] = weakref.WeakKeyDictionary()
_unannounced = weakref.WeakSet[Pool]()
"""The pools whose new workers no node has waited for yet."""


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


def start(pools: Collection[Pool]) -> list[RemoteHandle]:
    """Start these pools' workers if need be, without waiting. They stay while the returned handles do."""
    _last_prompts.update(dict.fromkeys(pools, comfy_server.prompt_id()))
    _close_earlier_pools()
    _unannounced.update(pool for pool in pools if not pool.pids)
    return [RemoteHandle(pool, prepare_worker, comfy_flags.pickled()) for pool in pools]


@contextlib.contextmanager
def starting(pool: Pool, status: Status) -> Iterator[None]:
    """Wait for the pool's workers, starting them if need be, and keep them for the block."""
    (anchor,) = start([pool])
    with contextlib.closing(anchor):
        if pool in _unannounced:
            _unannounced.remove(pool)
            status.say(f"Starting a worker on each of {summary_of(pool.devices)}...")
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
