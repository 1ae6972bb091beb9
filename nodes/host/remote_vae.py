"""The workers' copy of a VAE: it is made in the background, and again once the VAE has changed."""

import contextlib
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import nn

from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.comfy import vae as comfy_vae
from wan_sp.nodes.comfy.objects import VAE
from wan_sp.nodes.host import workers
from wan_sp.nodes.host.status import Status
from wan_sp.nodes.host.vae_snapshot import Snapshot
from wan_sp.nodes.protocol import VAERunner, call_by_name, load_vae
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.memory import evict_where_short
from wan_sp.sp_backend.pool.future import CallFuture
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle

_COLLECTIVE = (VAERunner.run_whole, VAERunner.run_tiles)
_ANSWER_SECONDS = 0.1
"""Workers that are up answer within this time."""


class RemoteVAE:
    def __init__(self, pool: Pool, listed_on: torch.device) -> None:
        """ComfyUI is told that it is loaded on `listed_on`, and unloads it when that device runs short."""
        self.pool = pool
        self._copier = ThreadPoolExecutor(1)
        self._identity: object = None
        self._loading: Future[RemoteHandle] | None = None
        self._listing = _Listing(self, listed_on)

    @property
    def handle(self) -> RemoteHandle | None:
        """The copy, if live workers hold it or are building it."""
        loading = self._loading
        handle = loading.result() if loading and loading.done() and not loading.exception() else None
        return handle if handle and handle.is_held else None

    def holds(self, snapshot: Snapshot) -> bool:
        return bool(self.handle and self.handle.built.done() and snapshot.identity == self._identity)

    def are_workers_up(self) -> bool:
        """Whether the workers have imported ComfyUI. It starts them if need be."""
        (anchor,) = workers.start([self.pool])
        with contextlib.closing(anchor):
            return bool(wait([anchor.built], _ANSWER_SECONDS).done)

    def start_loading(self, snapshot: Snapshot) -> Future[RemoteHandle]:
        if not self._is_on_its_way or snapshot.identity != self._identity:
            pool, self._identity = self.pool, snapshot.identity
            self._loading = self._copier.submit(lambda: RemoteHandle(pool, load_vae, snapshot.recipe()))
        assert self._loading is not None
        return self._loading

    def load(self, snapshot: Snapshot, status: Status) -> None:
        with workers.starting(self.pool, status):
            status.show("Loading the VAE...")
            loading = self.start_loading(snapshot)
            while wait([loading], _ANSWER_SECONDS).not_done:
                comfy_server.check_cancel()
            loading.result().restore()

    def get_head_start(self, vae: VAE) -> None:
        """Start to put it on the GPUs, without waiting. Whether it has changed is left to the next call."""
        if not self._is_on_its_way:
            self.start_loading(Snapshot(vae))
        comfy_vae.list_as_loaded(self._listing)
        self._copier.submit(self.start, VAERunner.get_head_start)

    def make_room(self, activations: int) -> None:
        """Evict ComfyUI's own models from each GPU on which a rank is short of memory for a call."""
        models, devices = workers.comfyuis_models(self.pool), self.pool.devices
        evict_where_short(models, devices, lambda: self.start(VAERunner.lacks_memory, activations).result())
        comfy_vae.list_as_loaded(self._listing)

    def start(self, method: Callable[..., Any], *args: Any) -> CallFuture:
        """Call a method of `VAERunner` on every rank, once it has been loaded."""
        assert self._loading is not None
        return self._loading.result().submit(
            call_by_name, method.__name__, *args, local=method not in _COLLECTIVE
        )

    def unload(self) -> None:
        if handle := self.handle:
            workers.free(handle, call_by_name, VAERunner.unload.__name__)

    @property
    def _is_on_its_way(self) -> bool:
        """Whether the workers have a copy or are about to, of the VAE as it was at some time."""
        return self._loading is not None and (not self._loading.done() or self.handle is not None)


class _Listing(comfy_vae.ModelPatcher):
    """Stands for the workers' VAE among ComfyUI's loaded models, so that ComfyUI can unload it."""

    def __init__(self, remote: RemoteVAE, device: torch.device) -> None:
        super().__init__(nn.Module(), device, CPU, size=1)
        self._pool, self._remote = remote.pool, weakref.ref(remote)

    @property
    def pool(self) -> Pool:
        return self._pool

    def load(self, *args: Any, **kwargs: Any) -> None:
        """Load nothing, and log nothing."""

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all and (remote := self._remote()):
            remote.unload()
        return super().detach(unpatch_all)
