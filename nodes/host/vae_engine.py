"""Run a VAE's encodes and decodes in the workers, or else in stock with the reason on the node."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor, nn

from wan_sp.nodes.comfy import server as comfy_server
from wan_sp.nodes.comfy import vae as comfy_vae
from wan_sp.nodes.comfy import vae_tiles, wan_vae
from wan_sp.nodes.comfy.objects import VAE
from wan_sp.nodes.host import workers
from wan_sp.nodes.host.settings import home_device
from wan_sp.nodes.host.status import Status
from wan_sp.nodes.host.vae_snapshot import Snapshot
from wan_sp.nodes.mirror.state import RandomState
from wan_sp.nodes.protocol import Survey, VAECall, VAERunner, call_by_name, load_vae
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.memory import HEADROOM_BYTES, evict_where_short
from wan_sp.sp_backend.pool.future import CallFuture
from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor
from wan_sp.sp_backend.torch_settings import TorchSettings
from wan_sp.vae.schedule import SplitOptions

MAX_PIXELS_IN_STOCK = {"cuda": (40e6, 4e6)}
"""Stock is done with so many before workers have started, and before those that are up have loaded the VAE."""
_ANSWER_SECONDS = 0.1
"""Workers that are up answer within this time."""


class VAEEngine:
    """One VAE in one pool. It is copied to the workers when it is used, and again once it has changed."""

    def __init__(
        self, devices: Sequence[torch.device], home: torch.device, options: SplitOptions, speeds: str, status: Status
    ) -> None:
        """`home` is the device on which stock runs the VAE."""
        self.pool = workers.pool_on(devices)
        self._home, self._options, self._speeds, self._status = home, options, speeds, status
        self._copier = ThreadPoolExecutor(1)
        self._identity: object = None
        self._loading: Future[RemoteHandle] | None = None
        self._listing = _Listing(self, home_device(devices, home))
        self._too_large: set[Hashable] = set()
        self._notes: dict[str, str] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "VAEEngine":
        return VAEEngine(self.pool.devices, self._home, self._options, self._speeds, self._status)

    def call(self, vae: VAE, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        """Return what this method of ComfyUI's VAE does."""
        stock, verb = getattr(comfy_vae.StockVAE, method), method.partition("_")[0]
        try:
            snapshot = self._snapshot(vae, method)
            _, (_, x), *arguments = inspect.signature(stock).bind(vae, *args, **kwargs).arguments.items()
            result = self._in_workers(vae, snapshot, method, x, dict(arguments))
        except UnsupportedError as reason:
            note = f"The {verb} runs on one GPU: {reason}."
        else:
            self._notes.pop(verb, None)
            self._status.show(self._status.in_use(), *self._notes.values())
            return result.to(vae.output_device)
        is_news, self._notes[verb] = self._notes.get(verb) != note, note
        (self._status.say if is_news else self._status.show)(*self._notes.values())
        return stock(vae, *args, **kwargs)

    def get_head_start(self, vae: VAE, method: str) -> None:
        """Start to load the VAE for a later call of this method, without waiting."""
        with contextlib.suppress(UnsupportedError):  # That call says why.
            self._check(vae, method)
            loading = self._loading if self._loading and not self._is_lost else self._load(Snapshot(vae))
            comfy_vae.list_as_loaded(self._listing)
            self._copier.submit(lambda: _start(loading.result(), VAERunner.get_head_start))

    def unload(self) -> None:
        if handle := self._handle:
            workers.free(handle, call_by_name, VAERunner.unload.__name__)

    # Each of these raises `UnsupportedError` with the reason for which stock must run the call.

    def _check(self, vae: VAE, method: str) -> None:
        if vae.device != self._home:
            raise UnsupportedError(f"a node has moved it to {vae.device}")
        if vae_tiles.has_tiles(vae, method):
            if self._options.split == "off":
                raise UnsupportedError("split is off")
        elif not wan_vae.is_wan_vae(vae.first_stage_model):
            advice = vae_tiles.has_tiles(vae, f"{method}_tiled")
            raise UnsupportedError("only the tiled node divides this VAE's work" if advice else "its work cannot be divided")

    def _snapshot(self, vae: VAE, method: str) -> Snapshot:
        self._check(vae, method)
        return Snapshot(vae)

    def _in_workers(self, vae: VAE, snapshot: Snapshot, method: str, x: Tensor, arguments: dict[str, Any]) -> Tensor:
        encodes, has_tiles = method.startswith("encode"), vae_tiles.has_tiles(vae, method)
        if arguments.pop("vae_options", None) or (arguments and not has_tiles):
            raise UnsupportedError("a node gives it options of its own")
        if type(x) is not Tensor or (torch.is_grad_enabled() and x.requires_grad):
            raise UnsupportedError("its input is no plain tensor")
        if not has_tiles:
            x = comfy_vae.as_clips(vae, x) if encodes else x
            network, layers_input = wan_vae.describe(vae.first_stage_model, encodes), x.movedim(-1, 1) if encodes else x
            network.check(layers_input)

        size = method, x.shape, repr(arguments)
        if size in self._too_large:
            raise UnsupportedError("the workers have run out of memory at this size")
        try:
            with workers.serving(self.pool):
                handle = self._loaded(snapshot, comfy_vae.pixel_count(vae, x, encodes))
                speeds = self.pool.speeds(self._speeds)
                if has_tiles:
                    activations = comfy_vae.tile_bytes(vae, x, encodes, arguments) + HEADROOM_BYTES
                else:
                    activations = network.activation_bytes(layers_input.shape, vae.vae_dtype.itemsize, speeds, self._options)
                settings = TorchSettings.capture(self._home)
                call = VAECall(method, SharedTensor.of(x), arguments, activations, speeds, settings)
                with self.pool.session():  # Its end frees the activations, for ComfyUI's next node.
                    self._make_room(handle, activations)
                    comfy_vae.list_as_loaded(self._listing)
                    if has_tiles:
                        return self._run_tiles(handle, call)
                    batch, channels, *sides = network.output_shape(layers_input.shape)
                    shape = (batch, channels, *sides) if encodes else (batch, *sides, channels)
                    result = SharedTensor(shape, vae.vae_output_dtype())
                    _fill(result, _start(handle, VAERunner.run_whole, call, self._options, result))
                    return result.tensor
        except torch.OutOfMemoryError:  # Stock then takes smaller tiles, or pages its weights.
            self._too_large.add(size)
            raise UnsupportedError("the workers have run out of memory at this size") from None

    def _run_tiles(self, handle: RemoteHandle, call: VAECall) -> Tensor:
        surveys: list[Survey] = _start(handle, VAERunner.survey, call).result()
        survey = surveys[0]
        if survey.tiles < 2:
            raise UnsupportedError("there is only one tile")
        call = call._replace(activations=call.activations + survey.held_bytes)
        self._make_room(handle, call.activations)
        result = SharedTensor(survey.shape, survey.dtype)
        outcome = _fill(result, _start(handle, VAERunner.run_tiles, call, result, RandomState.capture(self._home)))
        if isinstance(outcome, str):
            raise UnsupportedError(outcome)
        outcome.apply(self._home)
        return result.tensor

    def _make_room(self, handle: RemoteHandle, activations: int) -> None:
        """Evict ComfyUI's own models from each GPU on which a rank is short of memory."""
        models = workers.comfyuis_models(self.pool)
        evict_where_short(models, self.pool.devices, lambda: _start(handle, VAERunner.lacks_memory, activations).result())

    # Loading.

    @property
    def _handle(self) -> RemoteHandle | None:
        loading = self._loading
        return loading.result() if loading and loading.done() and not loading.exception() else None

    @property
    def _is_lost(self) -> bool:
        """Whether loading has failed, or the workers have ended since."""
        return bool(self._loading and self._loading.done() and not (self._handle and self._handle.is_held))

    def _load(self, snapshot: Snapshot) -> Future[RemoteHandle]:
        """Start to copy the VAE to the workers in the background, unless they have it as it is now."""
        if self._loading is None or self._is_lost or snapshot.identity != self._identity:
            pool = self.pool
            self._identity = snapshot.identity
            self._loading = self._copier.submit(lambda: RemoteHandle(pool, load_vae, snapshot.recipe()))
        return self._loading

    def _loaded(self, snapshot: Snapshot, pixels: int) -> RemoteHandle:
        """Wait until the workers have the VAE, unless stock would be done with so many pixels by then."""
        if (handle := self._handle) and handle.is_held and handle.built.done() and snapshot.identity == self._identity:
            return handle
        if limits := MAX_PIXELS_IN_STOCK.get(self._home.type):
            (anchor,) = workers.start([self.pool])
            with contextlib.closing(anchor):
                if pixels < limits[bool(wait([anchor.built], _ANSWER_SECONDS).done)]:
                    self._load(snapshot)
                    raise UnsupportedError("that is sooner, this once, than waiting for the workers to load it")
        with workers.starting(self.pool, self._status):
            self._status.show("Loading the VAE...")
            loading = self._load(snapshot)
            while wait([loading], _ANSWER_SECONDS).not_done:
                comfy_server.check_cancel()
            loading.result().restore()
        return loading.result()


def _start(handle: RemoteHandle, method: Callable[..., Any], *args: Any) -> CallFuture:
    is_local = method not in (VAERunner.run_whole, VAERunner.run_tiles)
    return handle.submit(call_by_name, method.__name__, *args, local=is_local)


def _fill(result: SharedTensor, filling: CallFuture) -> Any:
    """Wait while the ranks write a result, whose pages are faulted in meanwhile. Return the leader's reply."""
    result.prefault()
    return filling.result()[0]


class _Listing(comfy_vae.ModelPatcher):
    """Stands for the workers' VAE among ComfyUI's loaded models, so that ComfyUI can unload it."""

    def __init__(self, engine: VAEEngine, device: torch.device) -> None:
        super().__init__(nn.Module(), device, CPU, size=1)
        self._pool, self._engine = engine.pool, weakref.ref(engine)

    @property
    def pool(self) -> Pool:
        return self._pool

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all and (engine := self._engine()):
            engine.unload()
        return super().detach(unpatch_all)
