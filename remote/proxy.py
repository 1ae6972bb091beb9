"""A weightless proxy for a model that lives in a pool.

It is an instance of the stock class, with the stock config, but it has no layers: a change to a
layer here would never reach the workers. Every stock method is served here, forwarded to the
workers, or refused by name, including those that a later diffusers adds.
"""

import functools
import inspect
import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from wan_sp.models.patching import diffusers_hooks
from wan_sp.models.source import Source
from wan_sp.remote import export, model_runner
from wan_sp.sp_backend.atomic import atomic_save
from wan_sp.sp_backend.device_speeds import SpeedsOption
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.memory.manager import Evictable
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.pool import Job, Pool, RemoteHandle
from wan_sp.sp_backend.torch_internals import parse_to_arguments

S = TypeVar("S", bound="ModelProxy")

_KEPT = {"register_to_config", "save_config", "to_json_file"}
_FORWARDED = {"enable_layerwise_casting"}
_REFUSED_FROM_TORCH = {"state_dict", "load_state_dict", "type", "to_empty", "compile"}
_REFUSED_FROM_TORCH |= {"apply", "smart_apply", "add_module", "register_module", "set_submodule"}
_REMEDY = "start the script with `wan-sp run` to hold real models, or use sp_degree=1"


class _NoSuchPart(UnsupportedError, AttributeError):
    pass


class ModelProxy(ModelMixin):
    """The base of the proxies. Its methods run in the workers, through `handle`."""

    stock: ClassVar[type[ModelMixin]]

    def __init_subclass__(
        cls, kept: frozenset[str] = frozenset(), forwarded: frozenset[str] = frozenset()
    ) -> None:
        """Forward or refuse each stock method.

        `kept` ones work without layers; `forwarded` ones run in workers.
        """
        super().__init_subclass__()
        ours = {name for base in cls.__mro__ if issubclass(base, ModelProxy) for name in vars(base)}
        for name in dir(cls.stock) if "stock" in vars(cls) else ():
            is_method = inspect.isfunction(inspect.getattr_static(cls.stock, name))
            is_torchs = hasattr(nn.Module, name) and name not in _REFUSED_FROM_TORCH
            is_served = name in ours | kept | _KEPT
            if is_method and not (name.startswith("_") or is_torchs or is_served):
                setattr(cls, name, _forwarder(name) if name in forwarded | _FORWARDED else _refuser(name))

    def __init__(self, handle: RemoteHandle) -> None:
        ModelMixin.__init__(self)
        self.handle = handle
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.local_models: Mapping[torch.device, Iterable[Evictable]] = {}  # The caller's own models.
        self.info: model_runner.ModelInfo | None = None
        self.device_speeds: SpeedsOption = "auto"
        self._is_info_current = False  # The workers make a change even if the wait for it is interrupted.
        # It holds nothing, but says where and in which dtype the caller keeps this model's inputs.
        self.placeholder = nn.Parameter(torch.empty(0), requires_grad=False)
        self.eval()

    @classmethod
    def load(cls: type[S], pool: Pool, source: Source) -> S:
        """Have the workers start to load it. Call `wait_until_loaded` before anything else."""
        return cls(RemoteHandle(pool, model_runner.load, source))

    @classmethod
    def from_model(cls: type[S], pool: Pool, model: ModelMixin) -> S:
        """Copy `model` into the workers. It stays as it is, and no reference to it is kept."""
        export.check_portable(model, cls.stock)
        file = export.write_weights(model, pool.scratch)
        self = cls(
            RemoteHandle(pool, model_runner.receive, cls.stock, dict(model.config), file, files=[file])
        )
        try:
            self.wait_until_loaded()
            self._copy_settings(model)
        except BaseException:
            self.handle.close()
            raise
        return self

    def wait_until_loaded(self) -> None:
        self.handle.check_open()
        if not self._is_info_current:
            self.handle.built.result()
            self._update_info(self.handle.submit(model_runner.describe, local=True).result()[0])

    @property
    def speeds(self) -> Speeds:
        return self.handle.pool.speeds(self.device_speeds)

    def release(self, user: object) -> None:
        """Free the workers' copy, unless another pipeline uses it."""
        self.users.discard(user)
        if not self.users:
            self.handle.close()

    def _update_info(self, info: model_runner.ModelInfo) -> None:
        self.info, self._is_info_current = info, True
        self.register_to_config(**info.config)
        self.placeholder.data = self.placeholder.data.to(info.dtype)

    def _copy_settings(self, model: ModelMixin) -> None:
        self.placeholder.data = self.placeholder.data.to(model.device)
        for method, kwargs in export.settings_of(model).items():
            self._change(method, **kwargs)

    def _change(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        self._run_change(model_runner.call, method, args, kwargs)

    def _run_change(self, job: Job, *args: Any) -> None:
        self._is_info_current = False
        info = self.handle.change(model_runner.change, job, *args)[0]
        self._update_info(info)
        for warning in info.warnings:
            warnings.warn(warning, stacklevel=1)

    def claim_memory(self, activations: int) -> None:
        """Evict the caller's own models from each GPU on which a rank is short of memory."""
        if not any(x.resident_bytes for on_device in self.local_models.values() for x in on_device):
            return
        lacks = self.handle.submit(model_runner.lacks_memory, activations, local=True).result()
        for device in itertools.compress(self.handle.pool.devices, lacks):
            for evictable in [x for x in self.local_models.get(device, ()) if x.resident_bytes]:
                evictable.evict()
                torch.cuda.empty_cache()

    def _check_call(self, *inputs: Tensor | None) -> None:
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
            raise UnsupportedError(
                f"Gradients do not flow through workers; use torch.no_grad(), or {_REMEDY}."
            )
        if hooks := diffusers_hooks(self):
            raise UnsupportedError(
                f"The hook {min(hooks)!r} was put on a proxy and cannot reach the workers; "
                f"call the model's own enable_ method, or {_REMEDY}."
            )

    # Stock methods.

    def to(self: S, *args: Any, **kwargs: Any) -> S:
        """Cast the workers' weights. They stay on their own ranks' devices, or wait in host memory."""
        device, dtype, _, memory_format = parse_to_arguments(*args, **kwargs)
        if changes := {name: x for name, x in (("dtype", dtype), ("memory_format", memory_format)) if x}:
            self._change("to", **changes)
        if device is not None:
            self.placeholder.data = self.placeholder.data.to(device)
            if device.type == "cpu":
                self.handle.submit(model_runner.offload_to_cpu, local=True).result()
        return self

    def cuda(self: S, device: int | torch.device | None = None) -> S:
        return self.to("cuda" if device is None else device)

    cpu = functools.partialmethod(to, "cpu")
    half = functools.partialmethod(to, torch.float16)
    bfloat16 = functools.partialmethod(to, torch.bfloat16)
    float = functools.partialmethod(to, torch.float32)
    double = functools.partialmethod(to, torch.float64)

    def enable_group_offload(self, onload_device: torch.device, *args: Any, **kwargs: Any) -> None:
        names = list(inspect.signature(self.stock.enable_group_offload).parameters)[2:]
        self._change("enable_group_offload", **dict(zip(names, args, strict=False)), **kwargs)
        if self.handle.pool.devices[0].type != "cpu":
            self.to(onload_device)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        variant: str | None = None,
        max_shard_size: int | str = "10GB",
        **kwargs: Any,
    ) -> None:
        """Save from the workers.

        The options are named because a pipeline passes on only those that it finds.
        """
        kwargs |= {
            "safe_serialization": safe_serialization,
            "variant": variant,
            "max_shard_size": max_shard_size,
        }
        with atomic_save(save_directory, kwargs) as draft:
            if problem := self.handle.submit(model_runner.save, draft, kwargs).result()[0]:
                raise OSError(problem)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise _NoSuchPart(
                f"This {self.stock.__name__} is a proxy for one in worker processes, "
                f"and has no {name!r}; {_REMEDY}."
            ) from None

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError(
            "A model in worker processes cannot be copied or pickled; use save_pretrained."
        )


def _forwarder(name: str) -> Callable[..., None]:
    def forward(self: ModelProxy, *args: Any, **kwargs: Any) -> None:
        self._change(name, *args, **kwargs)

    return forward


def _refuser(name: str) -> Callable[..., NoReturn]:
    def refuse(self: ModelProxy, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self.stock.__name__}.{name}() does not work on worker processes; {_REMEDY}."
        )

    return refuse
