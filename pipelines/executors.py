"""The two ways in which a pipeline runs on the ranks: as one of them (SPMD), or through a pool of workers."""

import itertools
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar, cast

import torch
from diffusers import DiffusionPipeline, ModelMixin
from torch import nn

from wan_sp.models.cfg_scheduler import CfgScheduler
from wan_sp.models.loading.folders import experts_of
from wan_sp.models.oom import EvictableEncoder
from wan_sp.models.patching import execution_device, group_offloads, has_accelerate_hook
from wan_sp.models.transformer.compile import compile_by_block
from wan_sp.models.transformer.parallelize import parallelize_transformer, restore_transformer
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.models.transformer.weights import restore_weights, set_up_weights
from wan_sp.models.vae.parallelize import codec_of, parallelize_vae, restore_vae
from wan_sp.pipelines.cfg_parallel import CfgParallel
from wan_sp.pipelines.options import Options
from wan_sp.pipelines.spmd import broadcast_result, synchronized_call
from wan_sp.remote import model_runner
from wan_sp.remote.proxy import ModelProxy
from wan_sp.remote.transformer import BaseTransformerProxy, proxy_for
from wan_sp.remote.vae import VAEProxy
from wan_sp.sp_backend.cfg_policy import CfgPolicy
from wan_sp.sp_backend.consistency import check_same
from wan_sp.sp_backend.devices import Device
from wan_sp.sp_backend.errors import InputError, UnsupportedError
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh, join_mesh
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.torch_internals import unwrap_compiled

T = TypeVar("T")
Arguments = dict[str, Any]
Resumed = Callable[[], AbstractContextManager[None]]


def proxy_class(model_cls: type[ModelMixin]) -> type[ModelProxy]:
    return VAEProxy if model_cls is VAEProxy.stock else proxy_for(model_cls)


class Executor(ABC):
    """Runs a pipeline's large models on the ranks."""

    device: torch.device
    """What "cuda" means in this process."""
    options: Options
    memory: DeviceMemory
    """This process's models on that device."""
    is_leader = True
    is_pinned = False
    """Whether this process may use no GPU but its own."""

    @abstractmethod
    def prepare_model(self, name: str, model: nn.Module, model_cls: type[ModelMixin]) -> nn.Module:
        """Return what the pipeline holds for `model`: itself, parallelized, or a proxy. It is idempotent."""

    @abstractmethod
    def generation(self, pipe: DiffusionPipeline, arguments: Arguments) -> AbstractContextManager[Arguments]:
        """Wrap one call of the pipeline, and yield the arguments to make it with."""

    @abstractmethod
    def prepare_generation(self, pipe: DiffusionPipeline, settings: Arguments) -> None:
        """Prepare a generation whose loop the pipeline runs itself. The ranks must agree on `settings`."""

    def session(self) -> AbstractContextManager[Resumed]:
        """Wrap a generation that pauses. It yields a context manager for each stretch of work."""
        return nullcontext(nullcontext)

    @abstractmethod
    def free_memory(self, size: int) -> None:
        """Evict large models from this process's device until `size` bytes are free."""

    @abstractmethod
    def ranks(self) -> Mesh | Pool:
        """Return the mesh or the pool on which the large models run."""

    @abstractmethod
    def for_deep_copy(self) -> "Executor":
        """Return the executor for a deep copy of the pipeline, on the same ranks."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError(
            "A wan-sp pipeline cannot be pickled, since it holds its ranks and its open files; "
            "use save_pretrained, or load it in the process that needs it."
        )

    def register_encoder(self, encoder: nn.Module) -> None:
        evictable = EvictableEncoder(encoder, self.device, weakref.WeakMethod(self.free_memory))
        self.memory.evictables.add(evictable)
        weakref.finalize(self, evictable.hook.remove)  # The encoder may be a stock pipeline's too.

    def close(self, models: Iterable[tuple[str, nn.Module]]) -> None:
        for evictable in list(self.memory.evictables):
            if isinstance(evictable, EvictableEncoder):
                evictable.hook.remove()

    def run_on_rank0(self, compute: Callable[[], T]) -> T:
        """Compute something on rank 0, and return the result on every rank."""
        return compute()

    def own_device(self, requested: Device) -> torch.device:
        """Return the device to use when a script that was written for one GPU names `requested`."""
        device = torch.device("cuda", requested) if isinstance(requested, int) else torch.device(requested)
        if device.type != "cuda":
            return device
        if self.device.type == "cpu":
            warnings.warn(
                "The ranks run on CPUs, so the pipeline stays there rather than on 'cuda'.", stacklevel=3
            )
            return self.device
        return self.device if self.is_pinned or device.index is None else device


def open_executor(options: Options) -> Executor:
    devices = options.pool_devices()
    return PoolExecutor(Pool.shared(devices), options) if devices else SpmdExecutor(options)


class SpmdExecutor(Executor):
    """For a process that is itself a rank, perhaps the only one. It parallelizes real models in place."""

    def __init__(self, options: Options) -> None:
        self.options = options
        cfg_parallel = options.cfg_parallel is not False
        self._mesh = join_mesh(options.sp_degree, options.devices, options.device_speeds, cfg_parallel)
        self.device = self._mesh.device
        self.memory = DeviceMemory(self.device, self._mesh.sp.size)
        self.is_leader = self._mesh.sp.is_leader
        self.is_pinned = self._mesh.size > 1
        self._claim = object()
        self._claims = {self._claim}  # Deep copies share this and the mesh, which the last to close closes.

    def for_deep_copy(self) -> "SpmdExecutor":
        twin = object.__new__(SpmdExecutor)
        vars(twin).update(vars(self), memory=DeviceMemory(self.device, self._mesh.sp.size), _claim=object())
        self._claims.add(twin._claim)
        return twin

    def prepare_model(self, name: str, model: nn.Module, model_cls: type[ModelMixin]) -> nn.Module:
        if isinstance(model, ModelProxy):
            raise _elsewhere(name)
        if name == "vae":
            parallelize_vae(model, self._mesh, self.options.vae_split, self.options.vae_halo_latents)
            codec_of(model).memory = self.memory
            return model
        if self._mesh.sp.size > 1 or placement_of(unwrap_compiled(model)):
            model = compile_by_block(model)
        inner = unwrap_compiled(model)
        parallelize_transformer(inner, self._mesh, fp8_exchange=self.options.fp8_exchange)
        set_up_weights(inner, self.options.weights, self._mesh.sp, self.memory)
        return model

    def free_memory(self, size: int) -> None:
        self.memory.evict_until(size)

    def ranks(self) -> Mesh:
        return self._mesh

    @contextmanager
    def generation(self, pipe: DiffusionPipeline, arguments: Arguments) -> Iterator[Arguments]:
        self._move_to_device(pipe)
        cfg_parallel = CfgParallel(pipe, self.options.cfg_parallel, self._mesh, self.memory)
        with (
            synchronized_call(pipe, arguments, self._mesh.sp) as agreed,
            cfg_parallel.routing(experts_of(pipe).values()),
            ExitStack() as undo,
        ):
            for first, second in _expert_pairs(pipe):
                if placement := placement_of(unwrap_compiled(first)):
                    placement.expect(placement_of(unwrap_compiled(second)))
                    undo.callback(placement.expect, None)
            for expert in experts_of(pipe).values():
                if placement := placement_of(unwrap_compiled(expert)):
                    undo.callback(placement.end_forward)  # Ctrl-C passes a forward's hooks by.
            yield agreed

    def prepare_generation(self, pipe: DiffusionPipeline, settings: Arguments) -> None:
        self._move_to_device(pipe)
        check_same(type(pipe).__name__, settings, self._mesh.sp)

    def _move_to_device(self, pipe: DiffusionPipeline) -> None:
        # Not at load time, since the script may ask for offloading first.
        device = execution_device(pipe)
        if self.device.type != "cpu" and (device.type == "cpu" or self._is_other_ranks_gpu(device)):
            pipe.to(self.device)
        for name, model in pipe.components.items():
            for hook in group_offloads(model) if isinstance(model, nn.Module) else ():
                stream = hook.config.stream
                if self._is_other_ranks_gpu(
                    torch.device(stream.device if stream else hook.config.onload_device)
                ):
                    raise InputError(
                        f"The {name} was set to load onto another rank's GPU; start the script with "
                        "`wan-sp run` and name the device 'cuda', or call wan_sp.init_mesh() first."
                    )

    def _is_other_ranks_gpu(self, device: torch.device) -> bool:
        return self.is_pinned and device.type == "cuda" and device.index not in (None, self.device.index)

    def run_on_rank0(self, compute: Callable[[], T]) -> T:
        return broadcast_result(compute, self._mesh.sp)

    def close(self, models: Iterable[tuple[str, nn.Module]]) -> None:
        super().close(models)
        for name, model in models:
            model = unwrap_compiled(model)
            if name == "vae":
                restore_vae(model)
            else:
                restore_transformer(model)
                restore_weights(model, self.device)
        self._claims.discard(self._claim)
        if not self._claims:
            self._mesh.close()


class PoolExecutor(Executor):
    """For a plain process. It keeps the sampling loop and the encoders, and holds proxies for the rest."""

    def __init__(self, pool: Pool, options: Options) -> None:
        self._pool = pool
        self.options = options
        self.device = pool.devices[0]
        self.memory = DeviceMemory(self.device)

    def for_deep_copy(self) -> NoReturn:
        raise UnsupportedError(
            "copy.deepcopy cannot copy a pipeline whose models are in worker processes; "
            "call from_pretrained again for models of its own, or from_pipe to share them."
        )

    def prepare_model(self, name: str, model: nn.Module, model_cls: type[ModelMixin]) -> nn.Module:
        model = model if name == "vae" else compile_by_block(model)
        proxy = (
            model if isinstance(model, ModelProxy) else proxy_class(model_cls).from_model(self._pool, model)
        )
        if proxy.handle.pool is not self._pool:
            raise _elsewhere(name)
        proxy.users.add(self)
        proxy.local_models = {self.device: self.memory.evictables}
        proxy.wait_until_loaded()
        proxy.device_speeds = self.options.device_speeds
        if isinstance(proxy, BaseTransformerProxy):
            proxy.fp8_exchange = self.options.fp8_exchange
            proxy.set_up(self.options.weights)
        else:
            codec_of(proxy).options = self.options.vae
        return proxy

    def free_memory(self, size: int) -> None:
        if self._pool.pids:
            self._pool.submit(model_runner.free_memory, str(self.device), size, local=True).result()

    def ranks(self) -> Pool:
        return self._pool

    def prepare_generation(self, pipe: DiffusionPipeline, settings: Arguments) -> None:
        for model in pipe.components.values():
            if not isinstance(model, ModelProxy):
                continue
            model.handle.restore()  # One that cannot be loaded again says so before any work is done.
            if has_accelerate_hook(model):
                model.to("cpu")  # It is offloaded, but fresh workers load straight onto the GPU.

    @contextmanager
    def session(self) -> Iterator[Resumed]:
        with closing(self._pool.session()) as session:
            yield session.resumed

    @contextmanager
    def generation(self, pipe: DiffusionPipeline, arguments: Arguments) -> Iterator[Arguments]:
        self.prepare_generation(pipe, arguments)
        with self._pool.session(), ExitStack() as undo:
            for first, second in _expert_pairs(pipe):
                undo.enter_context(patch_attr(first, "other_expert_key", second.handle.key))
            policy = CfgPolicy(self.options.cfg_parallel, self._pool.speeds(self.options.device_speeds))
            if policy.is_possible:
                cfg_scheduler = CfgScheduler(pipe, policy)
                for expert in experts_of(pipe).values():
                    undo.enter_context(patch_attr(expert, "cfg_scheduler", cfg_scheduler))
            yield arguments

    def close(self, models: Iterable[tuple[str, nn.Module]]) -> None:
        super().close(models)
        for _, model in models:
            cast(ModelProxy, model).release(self)


def _expert_pairs(pipe: DiffusionPipeline) -> list[tuple[Any, Any]]:
    """Return each expert with the other, unless the script wants only one on the GPUs at a time."""
    experts = list(experts_of(pipe).values())
    is_wanted = pipe.config.get("boundary_ratio") is not None and not any(map(has_accelerate_hook, experts))
    return list(itertools.permutations(experts, 2)) if is_wanted else []


def _elsewhere(name: str) -> InputError:
    return InputError(
        f"The {name} lives in workers on other devices; keep sp_degree and devices as they were, "
        "or load it again with from_pretrained."
    )
