"""The MODEL: a patcher over ComfyUI's own layers, which it never loads, and whose forward runs in workers."""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

import torch

from wan_sp.nodes import families
from wan_sp.nodes.comfy import memory as comfy_memory
from wan_sp.nodes.comfy import patcher as comfy_patcher
from wan_sp.nodes.comfy.attention import check_attention, check_kernel
from wan_sp.nodes.comfy.forward import may_see_the_batch
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.nodes.common import watched
from wan_sp.nodes.common.weights.loading import Loader, keep_mapped, load_file, loader_of, take_over
from wan_sp.nodes.host import last_resort, model_needs, next_model, plugins, workers
from wan_sp.nodes.host.engine import Engine
from wan_sp.nodes.host.interception import Interception
from wan_sp.nodes.host.last_resort import LastResort
from wan_sp.nodes.host.loaded_weights import for_saving
from wan_sp.nodes.host.settings import COMPUTE_DTYPES, Settings, home_device
from wan_sp.nodes.host.status import Status
from wan_sp.nodes.host.twin import twin_of
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.pool.pool import Pool
from wan_sp.sp_backend.torch_internals import compile_options_of, unwrap_compiled

_STATE = "_wan_sp"


def load_model(path: Path, weight_dtype: str, settings: Settings) -> Patcher:
    """Load a model for the workers, which load it at its first forward."""
    model_needs.check_code("load_model")
    check_attention(settings.attention_backend)
    devices = settings.pool_devices(comfy_memory.model_device())
    return _adopt(load_file(path, weight_dtype), settings, devices, Status(devices))


def parallelize(patcher: Patcher, settings: Settings) -> Patcher:
    """Return a MODEL that runs on all the devices, or `patcher` itself if that is only ComfyUI's own."""
    devices = settings.pool_devices(comfy_memory.model_device())
    status = Status(devices)
    if devices == (comfy_memory.model_device(),):
        return patcher
    check_attention(settings.attention_backend)
    try:
        model_needs.check_code("parallelize")
        model = getattr(patcher.model, comfy_patcher.TRANSFORMER, None)
        if model is None or not families.may_be_split(model):
            kind = type(patcher.model).__name__
            raise UnsupportedError(f"A {kind} model is not one of ComfyUI's own transformers.")
        return _adopt(patcher, settings, devices, status)
    except UnsupportedError as reason:
        last_resort.announce(status, str(reason))
        return patcher


def _adopt(patcher: Patcher, settings: Settings, devices: Sequence[torch.device], status: Status) -> Patcher:
    check_kernel(settings.attention_backend)
    model_needs.check_model(patcher)
    if _STATE not in vars(patcher.model):
        setattr(patcher.model, _STATE, _ModelState(patcher))
    state: _ModelState = getattr(patcher.model, _STATE)
    ours = take_over(patcher, ParallelPatcher)
    ours.load_device = home_device(devices, comfy_memory.model_device())
    ours.settings, ours.status, ours.lease = settings, status, state.lease(devices)
    ours.last_resort = LastResort()
    ours.stock = patcher.stock if isinstance(patcher, ParallelPatcher) else patcher
    ours.remove_wrappers_with_key(comfy_patcher.APPLY_MODEL, comfy_patcher.compile_keys()[0])
    ours.add_wrapper_with_key(comfy_patcher.PREPARE_SAMPLING, _STATE, _prepare_sampling)
    ours.add_wrapper_with_key(comfy_patcher.APPLY_MODEL, _STATE, comfy_patcher.without_allocation_graph)
    for name, replacement in patcher.object_patches.items():
        del ours.object_patches[name]
        ours.add_object_patch(name, replacement)
    if (
        dtype := COMPUTE_DTYPES[settings.compute_dtype]
    ) and comfy_patcher.COMPUTE_DTYPE not in ours.object_patches:
        ours.object_patches[comfy_patcher.COMPUTE_DTYPE] = dtype
        ours.force_cast_weights |= dtype == torch.float32  # A GPU's fp8 and fp4 matmuls give no fp32.
    next_model.register(ours)
    return ours


def _prepare_sampling(
    prepare: Callable[..., Any], patcher: Patcher, shape: Any, *args: Any, **kwargs: Any
) -> Any:
    def load(which: Patcher) -> Any:
        return prepare(which, shape, *args, **kwargs)

    if not isinstance(patcher, ParallelPatcher):  # A node has given it a class that is not derived from ours.
        return load(patcher)
    return patcher.last_resort.prepare(patcher, load, tuple(shape))


class _Lease:
    """Held by the patchers that use an engine. ComfyUI may keep the model itself long after they are gone."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine


class _ModelState:
    """What all our patchers of one model share. It lives and ends with ComfyUI's model."""

    def __init__(self, patcher: Patcher) -> None:
        # A stock sampler may have merged LoRAs into the weights, by which a GGUF model's file is found.
        self._layers = watched.layers_of(comfy_patcher.unloaded(patcher))
        self._loader: Loader = loader_of(patcher)
        keep_mapped(patcher, self._loader)
        self.interception = Interception(self._layers)
        self._engines: dict[tuple[torch.device, ...], Engine] = {}
        self._leases: weakref.WeakValueDictionary[Engine, _Lease] = weakref.WeakValueDictionary()

    def lease(self, devices: Sequence[torch.device]) -> _Lease:
        key = tuple(devices)
        engine = self._engines[key] = self._engines.get(key) or Engine(self._layers, self._loader, devices)
        if (lease := self._leases.get(engine)) is None:
            lease = self._leases[engine] = _Lease(engine)
            # The collector may run in any thread, holding any lock, so it leaves the work to another.
            release = threading.Thread(target=_release, args=(weakref.ref(self), key), daemon=True)
            weakref.finalize(lease, release.start).atexit = False
        return lease

    def if_unused(self, key: tuple[torch.device, ...], action: Callable[[Engine], None]) -> None:
        if self._engines[key] not in self._leases:
            action(self._engines[key])

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        """Stock's models cannot be copied so either. If one could, its copy would get its LoRAs twice."""
        raise UnsupportedError("A model that runs in wan-sp's workers cannot be copied; load it again.")


def _release(state: "weakref.ref[_ModelState]", key: tuple[torch.device, ...]) -> None:
    """Free the GPUs at once, and the workers later: a new patcher of the model is often about to be made."""
    for action in (Engine.unload, Engine.close):
        if alive := state():
            alive.if_unused(key, action)
        del alive
        threading.Event().wait(workers.IDLE_SECONDS)


class ParallelPatcher(comfy_patcher.ModelPatcher):
    """Nodes patch it as they do any other. Loading it applies all but its weight patches.

    It reports a size of one byte, so ComfyUI evicts nothing for it.
    Each public method overrides one of ComfyUI's, whose name is checked at first use.
    """

    settings: Settings
    status: Status
    lease: _Lease
    stock: Patcher
    """The patcher that it was made from, which knows how to undo what a stock sampler has loaded."""
    last_resort: LastResort
    _leaves_after_run = False
    _options: Mapping[str, Any] = MappingProxyType({})
    """The `model_options` of the sampler's current step."""

    @property
    def engine(self) -> Engine:
        return self.lease.engine

    @property
    def pool(self) -> Pool:
        return self.engine.pool

    @property
    def interception(self) -> Interception:
        return getattr(self.model, _STATE).interception

    @property
    def compile_request(self) -> dict[str, Any] | None:
        """The arguments that a node has given `torch.compile`."""
        return self.model_options.get(comfy_patcher.compile_keys()[1])

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        if comfy_patcher.makes_a_copy(self, *args, **kwargs):
            return self._to_copy().clone(*args, **kwargs)
        clone = super().clone(*args, **kwargs)
        comfy_patcher.copy_plugin_attributes(self, clone)
        clone.last_resort = LastResort()
        return clone

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> Patcher:
        return self._to_copy().deepclone_multigpu(*args, **kwargs)

    def _to_copy(self) -> Patcher:
        last_resort.announce(
            self.status, f"{plugins.calling_plugin()} copies the model. Put Use All GPUs after it."
        )
        return twin_of(self)

    # Compile nodes. The workers compile the blocks instead.

    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: object) -> None:
        if key != comfy_patcher.compile_keys()[0]:
            super().add_wrapper_with_key(wrapper_type, key, wrapper)

    def add_object_patch(self, name: str, obj: Any) -> None:
        if (inner := unwrap_compiled(obj)) is not obj and isinstance(obj, torch.nn.Module):
            self.model_options[comfy_patcher.compile_keys()[1]] = compile_options_of(obj)
            if inner is self.get_model_object(name):
                return
            obj = inner
        super().add_object_patch(name, obj)

    # Loading.

    def model_size(self) -> int:
        return 1

    def loaded_size(self) -> int:
        """ComfyUI unloads a model in part only if it needs less than this."""
        return self.engine.file_bytes if self.engine.is_loaded else 1

    def prepare_state(self, *args: Any, **kwargs: Any) -> None:
        self._options = next(
            (x for x in (*args, *kwargs.values()) if isinstance(x, dict)), self.model_options
        )
        super().prepare_state(*args, **kwargs)

    def get_free_memory(self, device: torch.device) -> float:
        """ComfyUI batches the guidance passes if they fit in this.

        Where a patch could tell, it is what stock would have. Otherwise the workers decide.
        """
        if not (
            self.last_resort.is_taken
            or may_see_the_batch(self._options, _STATE)
            or self.engine.is_patched(self)
        ):
            return float("inf")
        stays_loaded = device.type != "cpu" and not self.stock.is_dynamic()
        free = super().get_free_memory(device) + self.engine.bytes_on(device)
        return free - self.stock.model_size() * stays_loaded

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> int:
        self.patch_model(device_to)
        return 0

    def patch_model(self, device_to: torch.device | None = None, *args: Any, **kwargs: Any) -> Any:
        """Make this the loaded patcher. ComfyUI calls it before each use."""
        self._leaves_after_run = False
        self.interception.patcher = None  # Its backups are not a stock sampler's.
        comfy_patcher.undo_loading(self.stock)
        self.unpatch_model()
        super().patch_model(load_weights=False)
        self.interception.patcher = self
        self.object_patches_backup[f"{_STATE}.interception.patcher"] = None
        comfy_patcher.announce_loading(self, device_to or self.load_device)
        self.apply_hooks(self.forced_hooks, force_apply=True)
        return self.model

    def load(self, *args: Any, **kwargs: Any) -> None:
        """Load nothing: each worker places the weights at its next forward."""

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any
    ) -> int:
        """Give up blocks on ComfyUI's GPU alone.

        It reports all that was asked for, or ComfyUI would unload it from the other GPUs too. ComfyUI
        measures what is free before it asks the next model.
        """
        size = math.ceil(memory_to_free)
        self.engine.give_up(size, self.load_device)
        return size

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(None, unpatch_weights=False)

    def patch_hooks(self, hooks: Any) -> None:
        self.current_hooks = hooks

    def detach(self, unpatch_all: bool = True) -> Any:
        """Unload the model, unless `unpatch_all` is False, which means that a clone is taking its place.

        During a run it waits for the end. A preview's decoder may ask for memory at each step.
        """
        if unpatch_all and self.model.current_patcher is self:
            self._leaves_after_run = True
            self.engine.empty_cache()
            return self.model
        if unpatch_all:
            self.engine.end_run()
            self.engine.unload()
        return super().detach(unpatch_all)

    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, torch.Tensor]:
        return for_saving(self, super().model_state_dict_for_saving(model, prefix), prefix)

    # A sampler's run.

    def pre_run(self) -> None:
        if twin := self.last_resort.running_twin:
            twin.pre_run()
            return
        self.engine.end_run()  # A node may have called the model outside a sampler.
        super().pre_run()

    def cleanup(self) -> None:
        try:
            if twin := self.last_resort.running_twin:
                self.current_hooks = None
                twin.cleanup()
            else:
                super().cleanup()
        finally:
            self._options = ParallelPatcher._options
            self.last_resort.end_run()
            self.engine.end_run()
        if self._leaves_after_run:  # ComfyUI has taken it off its list, and would never ask again.
            self._leaves_after_run = False
            self.detach()
