"""The two ways to drive the ranks: as one of them, or from outside through a pool."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from diffusers import DiffusionPipeline, ModelMixin
from torch import nn

from wan_sp.models.cfg_policy import CfgPolicy, Turns
from wan_sp.models.loading.folders import experts_of
from wan_sp.models.oom import Guest
from wan_sp.models.patching import execution_device, group_offloads, has_accelerate_hook
from wan_sp.models.transformer.compile import compile_by_block
from wan_sp.models.transformer.parallelize import parallelize_transformer, restore_transformer
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.models.transformer.weights import set_up_weights
from wan_sp.models.vae.parallelize import coder_of, parallelize_vae, restore_vae
from wan_sp.pipelines.cfg_parallel import Halves
from wan_sp.pipelines.options import Options
from wan_sp.pipelines.spmd import agreed_call, leaders_result
from wan_sp.remote import model_runner
from wan_sp.remote.proxy import StandIn
from wan_sp.remote.transformer import AnyTransformerStandIn, stand_in_for
from wan_sp.remote.vae import VAEStandIn
from wan_sp.sp_backend.consistency import check_same
from wan_sp.sp_backend.devices import Device
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.group import Group
from wan_sp.sp_backend.memory.manager import Room
from wan_sp.sp_backend.mesh import Mesh, join_mesh
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.torch_internals import unwrap_compiled

T = TypeVar("T")
Arguments = dict[str, Any]
Resumed = Callable[[], AbstractContextManager[None]]


def stand_in_class(kind: type[ModelMixin]) -> type[StandIn]:
    return VAEStandIn if kind is VAEStandIn.stock else stand_in_for(kind)


class Driver(ABC):
    device: torch.device
    """What "cuda" means in this process."""
    options: Options
    room: Room
    """This process's models on that device."""
    is_leader = True
    is_pinned = False
    """Whether this process may use no GPU but its own."""

    @abstractmethod
    def adopt(self, name: str, model: nn.Module, kind: type[ModelMixin]) -> nn.Module:
        """The component that serves for `model`, a `kind`. Adopting a component again changes nothing."""

    @abstractmethod
    def generation(self, pipe: DiffusionPipeline, arguments: Arguments) -> AbstractContextManager[Arguments]:
        """Surrounds one call of the pipeline, and gives the arguments to make it with."""

    @abstractmethod
    def prepare(self, pipe: DiffusionPipeline, settings: Arguments) -> None:
        """For a generation that the pipeline runs itself. The ranks must agree on `settings`."""

    def lasting(self) -> AbstractContextManager[Resumed]:
        """Surrounds a generation that pauses, and gives what surrounds each stretch of it."""
        return nullcontext(nullcontext)

    @abstractmethod
    def make_room(self, size: int) -> None:
        """Have the large models leave this process's device, until so many bytes are free."""

    @abstractmethod
    def ranks(self) -> Mesh | Pool:
        """Where the large models run."""

    def host(self, encoder: nn.Module) -> None:
        self.room.tenants.add(Guest(encoder, self.device, self.make_room))

    def close(self, models: Iterable[tuple[str, nn.Module]]) -> None:
        for tenant in list(self.room.tenants):
            if isinstance(tenant, Guest):
                tenant.hook.remove()

    def once(self, compute: Callable[[], T]) -> T:
        """Compute something for all the ranks."""
        return compute()

    def own_device(self, requested: Device) -> torch.device:
        """Where to go when a script, written for one GPU, names `requested`."""
        device = torch.device("cuda", requested) if isinstance(requested, int) else torch.device(requested)
        if device.type != "cuda":
            return device
        if self.device.type == "cpu":
            warnings.warn(
                "The ranks run on CPUs, so the pipeline stays there rather than on 'cuda'.", stacklevel=3
            )
            return self.device
        return self.device if self.is_pinned or device.index is None else device


def open_driver(options: Options) -> Driver:
    devices = options.pool_devices()
    return PoolDriver(Pool.shared(devices), options) if devices else RankDriver(options)


class RankDriver(Driver):
    """This process is a rank, perhaps the only one. It holds real models, parallelised in place."""

    def __init__(self, options: Options) -> None:
        self.options = options
        halves = options.cfg_parallel is not False
        self._mesh = join_mesh(options.sp_degree, options.devices, options.device_speeds, halves)
        self.device = self._mesh.device
        self.room = Room(self.device, self._mesh.sp.size)
        self.is_leader = self._mesh.sp.is_leader
        self.is_pinned = self._mesh.size > 1

    def adopt(self, name: str, model: nn.Module, kind: type[ModelMixin]) -> nn.Module:
        if isinstance(model, StandIn):
            raise _elsewhere(name)
        if name == "vae":
            parallelize_vae(model, self._mesh, self.options.vae_split, self.options.vae_halo_latents)
            coder_of(model).room = self.room
            return model
        if self._mesh.sp.size > 1 or placement_of(unwrap_compiled(model)):
            model = compile_by_block(model)
        inner = unwrap_compiled(model)
        parallelize_transformer(inner, self._mesh, fp8_exchange=self.options.fp8_exchange)
        set_up_weights(inner, self.options.weights, self._mesh.sp, self.room)
        return model

    def make_room(self, size: int) -> None:
        self.room.make(size)

    def ranks(self) -> Mesh:
        return self._mesh

    @contextmanager
    def generation(self, pipe: DiffusionPipeline, arguments: Arguments) -> Iterator[Arguments]:
        self._settle_on_device(pipe)
        halves = Halves(pipe, self.options.cfg_parallel, self._mesh, self.room)
        with agreed_call(pipe, arguments, self._mesh.sp) as agreed, halves.dealing(experts_of(pipe).values()):
            yield agreed

    def prepare(self, pipe: DiffusionPipeline, settings: Arguments) -> None:
        self._settle_on_device(pipe)
        check_same(type(pipe).__name__, settings, self._mesh.sp)

    def _settle_on_device(self, pipe: DiffusionPipeline) -> None:
        # Not at load time, since the script may ask for offloading first.
        device = execution_device(pipe)
        if self.device.type != "cpu" and (device.type == "cpu" or self._is_anothers(device)):
            pipe.to(self.device)
        for name, model in pipe.components.items():
            for hook in group_offloads(model) if isinstance(model, nn.Module) else ():
                stream = hook.config.stream
                if self._is_anothers(torch.device(stream.device if stream else hook.config.onload_device)):
                    raise InputError(
                        f"The {name} was set to load onto another rank's GPU; start the script with "
                        "`wan-sp run` and name the device 'cuda', or call wan_sp.init_mesh() first."
                    )

    def _is_anothers(self, device: torch.device) -> bool:
        return self.is_pinned and device.type == "cuda" and device.index not in (None, self.device.index)

    def once(self, compute: Callable[[], T]) -> T:
        return leaders_result(compute, self._mesh.sp)

    def close(self, models: Iterable[tuple[str, nn.Module]]) -> None:
        super().close(models)
        for name, model in models:
            (restore_vae if name == "vae" else restore_transformer)(model)
            if placement := placement_of(model):  # It still works, in this process alone.
                placement.join(Group(self.device), Room(self.device))
        self._mesh.close()


class PoolDriver(Driver):
    """This process keeps the sampling loop and the text encoder, and holds stand-ins for the rest."""

    def __init__(self, pool: Pool, options: Options) -> None:
        self._pool = pool
        self.options = options
        self.device = pool.devices[0]
        self.room = Room(self.device)

    def adopt(self, name: str, model: nn.Module, kind: type[ModelMixin]) -> nn.Module:
        model = model if name == "vae" else compile_by_block(model)
        stand_in = model if isinstance(model, StandIn) else stand_in_class(kind).hand_over(self._pool, model)
        if stand_in.resident.pool is not self._pool:
            raise _elsewhere(name)
        stand_in.users.add(self)
        stand_in.neighbours = {self.device: self.room.tenants}
        stand_in.wait_until_loaded()
        stand_in.device_speeds = self.options.device_speeds
        if isinstance(stand_in, AnyTransformerStandIn):
            stand_in.fp8_exchange = self.options.fp8_exchange
            stand_in.set_up(self.options.weights)
        else:
            coder_of(stand_in).options = self.options.vae
        return stand_in

    def make_room(self, size: int) -> None:
        if self._pool.pids:
            self._pool.submit(model_runner.make_room, self.device, size, local=True).result()

    def ranks(self) -> Pool:
        return self._pool

    def prepare(self, pipe: DiffusionPipeline, settings: Arguments) -> None:
        for model in pipe.components.values():
            if isinstance(model, StandIn) and has_accelerate_hook(model):
                model.to("cpu")  # It is offloaded, but fresh workers load straight onto the GPU.

    @contextmanager
    def lasting(self) -> Iterator[Resumed]:
        with closing(self._pool.generation()) as generation:
            yield generation.resumed

    @contextmanager
    def generation(self, pipe: DiffusionPipeline, arguments: Arguments) -> Iterator[Arguments]:
        self.prepare(pipe, arguments)
        with self._pool.generation():
            policy = CfgPolicy(self.options.cfg_parallel, self._pool.speeds(self.options.device_speeds))
            turns, experts = (
                Turns(pipe, policy),
                list(experts_of(pipe).values()) if policy.is_possible else [],
            )
            try:
                for expert in experts:
                    expert.turns = turns
                yield arguments
            finally:
                for expert in experts:
                    expert.turns = None

    def close(self, models: Iterable[tuple[str, nn.Module]]) -> None:
        super().close(models)
        for _, model in models:
            cast(StandIn, model).release(self)


def _elsewhere(name: str) -> InputError:
    return InputError(
        f"The {name} lives in workers on other devices; keep sp_degree and devices as they were, "
        "or load it again with from_pretrained."
    )
