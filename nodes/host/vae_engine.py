"""Run a VAE's encodes and decodes in the workers, or else in stock with the reason on the node."""

import contextlib
import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wan_sp.nodes.comfy import vae as comfy_vae
from wan_sp.nodes.comfy import vae_tiles, wan_vae
from wan_sp.nodes.comfy.objects import VAE
from wan_sp.nodes.host import workers
from wan_sp.nodes.host.remote_vae import RemoteVAE
from wan_sp.nodes.host.settings import home_device
from wan_sp.nodes.host.status import Status
from wan_sp.nodes.host.vae_snapshot import Snapshot
from wan_sp.nodes.mirror.state import RandomState
from wan_sp.nodes.protocol import Survey, VAECall, VAERunner
from wan_sp.sp_backend.errors import UnsupportedError, WorkerError
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.future import CallFuture
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor
from wan_sp.sp_backend.torch_settings import TorchSettings
from wan_sp.vae.schedule import SplitOptions

MAX_PIXELS_IN_STOCK = {"cuda": (40e6, 4e6)}
"""Stock is done with so many before the workers are up, and before those that are have loaded the VAE."""
_OUT_OF_MEMORY = "the workers have run out of memory at this size"


class VAEEngine:
    """One VAE in one pool. Its private methods raise `UnsupportedError` with the reason to use stock."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        home: torch.device,
        options: SplitOptions,
        speeds: str,
        status: Status,
    ) -> None:
        """`home` is the device on which stock runs the VAE."""
        self.pool = workers.pool_on(devices)
        self.remote = RemoteVAE(self.pool, home_device(devices, home))
        self._home, self._options, self._speeds, self._status = home, options, speeds, status
        self._too_large: set[Hashable] = set()
        self._notes: dict[str, str] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "VAEEngine":
        return VAEEngine(self.pool.devices, self._home, self._options, self._speeds, self._status)

    def call(self, vae: VAE, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        """Return what this method of ComfyUI's VAE does."""
        stock, verb = getattr(comfy_vae.StockVAE, method), method.partition("_")[0]
        try:
            self._check(vae, method)
            snapshot = Snapshot(vae)
            x, arguments = _input_and_options(inspect.signature(stock).bind(vae, *args, **kwargs))
            if vae_tiles.has_tiles(vae, method):
                result = self._run_tiles(vae, snapshot, method, x, arguments)
            else:
                result = self._run_whole(vae, snapshot, method, x)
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
            self.remote.get_head_start(vae)

    def _check(self, vae: VAE, method: str) -> None:
        if vae.device != self._home:
            raise UnsupportedError(f"a node has moved it to {vae.device}")
        if vae_tiles.has_tiles(vae, method):
            if self._options.split == "off":
                raise UnsupportedError("split is off")
        elif not wan_vae.is_wan_vae(vae.first_stage_model):
            if vae_tiles.has_tiles(vae, f"{method}_tiled"):
                raise UnsupportedError("only the tiled node divides this VAE's work")
            raise UnsupportedError("its work cannot be divided")
        elif method.endswith("_tiled"):
            raise UnsupportedError("its tiles cannot be divided")

    def _run_whole(self, vae: VAE, snapshot: Snapshot, method: str, x: Tensor) -> Tensor:
        """Run Wan's VAE. Pixels are channels-last in shared memory, as in an IMAGE."""
        encodes = method == "encode"
        x = comfy_vae.as_clips(vae, x) if encodes else x
        network, clips = wan_vae.describe(vae.first_stage_model, encodes), x.movedim(-1, 1) if encodes else x
        network.check(clips)
        batch, channels, *sides = network.output_shape(clips.shape)
        shape = (batch, channels, *sides) if encodes else (batch, *sides, channels)
        with self._serving(vae, snapshot, method, x, {}) as speeds:
            needed = network.activation_bytes(clips.shape, vae.vae_dtype.itemsize, speeds, self._options)
            call = VAECall(method, SharedTensor.of(x), {}, needed, speeds, TorchSettings.capture(self._home))
            self.remote.make_room(needed)
            result = SharedTensor(shape, vae.vae_output_dtype())
            _wait_for(result, self.remote.start(VAERunner.run_whole, call, self._options, result))
        return result.tensor

    def _run_tiles(
        self, vae: VAE, snapshot: Snapshot, method: str, x: Tensor, arguments: dict[str, Any]
    ) -> Tensor:
        with self._serving(vae, snapshot, method, x, arguments) as speeds:
            needed = comfy_vae.tile_bytes(vae, x, method.startswith("encode"), arguments) + HEADROOM_BYTES
            call = VAECall(
                method, SharedTensor.of(x), arguments, needed, speeds, TorchSettings.capture(self._home)
            )
            self.remote.make_room(needed)
            survey = self._survey(call)
            self.remote.make_room(needed)  # Now with what the blending takes.
            result, random_state = SharedTensor(survey.shape, survey.dtype), RandomState.capture(self._home)
            outcome = _wait_for(result, self.remote.start(VAERunner.run_tiles, call, result, random_state))
        if isinstance(outcome, str):
            raise UnsupportedError(outcome)
        outcome.apply(self._home)
        return result.tensor

    def _survey(self, call: VAECall) -> Survey:
        try:
            survey: Survey = self.remote.start(VAERunner.survey, call).result()[0]
        except WorkerError as error:
            if not self.remote.handle:  # The workers have died.
                raise
            # If the input is at fault, stock goes on to say so.
            raise UnsupportedError(f"its tiles could not be listed ({error.summary})") from error
        if survey.tiles < 2:
            raise UnsupportedError("there is only one tile")
        return survey

    @contextlib.contextmanager
    def _serving(
        self, vae: VAE, snapshot: Snapshot, method: str, x: Tensor, arguments: dict[str, Any]
    ) -> Iterator[Speeds]:
        """Wrap a call, once the workers have the VAE. Yield their speeds."""
        size = method, x.shape, repr(arguments)
        if size in self._too_large:
            raise UnsupportedError(_OUT_OF_MEMORY)
        try:
            with workers.serving(self.pool):
                if not self.remote.holds(snapshot):
                    self._load(snapshot, comfy_vae.pixel_count(vae, x, method.startswith("encode")))
                with self.pool.session():  # Its end frees the activations, for ComfyUI's next node.
                    yield self.pool.speeds(self._speeds)
        except torch.OutOfMemoryError:  # Stock takes smaller tiles, or pages its weights.
            self._too_large.add(size)
            raise UnsupportedError(_OUT_OF_MEMORY) from None

    def _load(self, snapshot: Snapshot, pixels: int) -> None:
        """Wait until the workers have the VAE, unless stock would be done with so many pixels by then."""
        limits = MAX_PIXELS_IN_STOCK.get(self._home.type)
        if limits and pixels < limits[self.remote.are_workers_up()]:
            self.remote.start_loading(snapshot)
            raise UnsupportedError("that is sooner, this once, than waiting for the workers to load it")
        self.remote.load(snapshot, self._status)


def _input_and_options(bound: inspect.BoundArguments) -> tuple[Tensor, dict[str, Any]]:
    _, (_, x), *others = bound.arguments.items()
    options = dict(others)
    if options.pop("vae_options", None) or not options.keys() <= comfy_vae.TILE_OPTIONS:
        raise UnsupportedError("a node gives it options of its own")
    if type(x) is not Tensor or (torch.is_grad_enabled() and x.requires_grad):
        raise UnsupportedError("its input is no plain tensor")
    return x, options


def _wait_for(result: SharedTensor, writing: CallFuture) -> Any:
    """Wait while the ranks write a result, whose pages are faulted in meanwhile. Return rank 0's reply."""
    result.prefault()
    return writing.result()[0]
