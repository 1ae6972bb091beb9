"""A weightless proxy for a model that lives in a pool.

It is an instance of the stock class, with the stock config, but it has no layers: a change to a
layer here would never reach the workers. Every stock method is served here, forwarded to the
workers, or refused by name, including those that a later diffusers or torch adds.
"""

import copy
import functools
import inspect
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import torch
from diffusers import ConfigMixin, ModelMixin
from torch import Tensor, nn

from wan_sp.models.patching import diffusers_hooks
from wan_sp.models.source import Source
from wan_sp.remote import export, model_runner
from wan_sp.remote.changes import REMEDY, InputsLike, is_called_by_library
from wan_sp.sp_backend.atomic import atomic_save
from wan_sp.sp_backend.device_speeds import SpeedsOption
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import UnsupportedError
from wan_sp.sp_backend.memory import Evictable, evict_where_short
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.pool import Job, Pool, RemoteHandle
from wan_sp.sp_backend.torch_internals import parse_to_arguments
from wan_sp.weights.fingerprint import fingerprint_of

S = TypeVar("S", bound="ModelProxy")

_KEPT = {"save_config", "to_json_file", "eval", "extra_repr", "forward", "share_memory", "xpu", "ipu", "mtia"}
_KEPT |= {"register_forward_hook", "register_forward_pre_hook"}  # They run in the caller, around the call.


class Setting(NamedTuple):
    """What a method that runs in the workers sets, as `RemoteHandle.change` takes it."""

    name: str | None
    is_default: bool = False


class _NoSuchPart(UnsupportedError, AttributeError):
    pass


class ModelProxy(ModelMixin):
    """The base of the proxies. Its methods run in the workers, through `handle`."""

    stock: ClassVar[type[ModelMixin]]
    local_attributes: ClassVar[frozenset[str]] = frozenset({"training", "forward"})
    """The real model's attributes that take effect when they are set in the caller."""
    info: model_runner.ModelInfo | None = None

    def __init_subclass__(
        cls, kept: frozenset[str] = frozenset(), forwarded: Mapping[str, Setting] | None = None
    ) -> None:
        """Forward or refuse each stock method.

        `kept` ones work without layers; `forwarded` ones run in workers.
        """
        super().__init_subclass__()
        ours = {name for base in cls.__mro__ if issubclass(base, ModelProxy) for name in vars(base)}
        settings = {"enable_layerwise_casting": Setting(None), **(forwarded or {})}
        for name in dir(cls.stock) if "stock" in vars(cls) else ():
            is_method = inspect.isfunction(inspect.getattr_static(cls.stock, name))
            if is_method and not (name.startswith("_") or name in ours | kept | _KEPT):
                setattr(cls, name, _forwarder(name, settings[name]) if name in settings else _refuser(name))

    def __init__(self, handle: RemoteHandle) -> None:
        ModelMixin.__init__(self)
        self.handle = handle
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.local_models: Mapping[torch.device, Iterable[Evictable]] = {}  # The caller's own models.
        self.device_speeds: SpeedsOption = "auto"
        self.training = False
        self._is_info_current = False  # The workers make a change even if the wait for it is interrupted.
        self._device = CPU  # Where the caller keeps this model's inputs.

    @classmethod
    def load(cls: type[S], pool: Pool, source: Source) -> S:
        """Have the workers start to load it. Call `wait_until_loaded` before anything else."""
        return cls(RemoteHandle(pool, model_runner.load, source, fingerprint_of([source.path])))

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

    def refusal(self, what: str) -> UnsupportedError:
        """Return the error for something that needs the real model. `what` leads up to the model's name."""
        return UnsupportedError(f"{what} a {self.stock.__name__} that is in worker processes; {REMEDY}.")

    def _update_info(self, info: model_runner.ModelInfo) -> None:
        before = self.info.config if self.info else {}
        self.info, self._is_info_current = info, True
        new = {name: x for name, x in info.config.items() if name not in before or x != before[name]}
        ConfigMixin.register_to_config(self, **{**self._config_edits(before), **copy.deepcopy(new)})

    def _config_edits(self, known: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a script has assigned to `config`, which diffusers allows."""
        return {name: now for name, x in known.items() if (now := getattr(self.config, name)) != x}

    def _copy_settings(self, model: ModelMixin) -> None:
        self._device = model.device
        for method, kwargs in export.settings_of(model).items():
            self._change(method, Setting(method), **kwargs)

    def _change(self, method: str, setting: Setting, /, *args: Any, **kwargs: Any) -> None:
        self._run_change(setting, model_runner.call, method, *copy.deepcopy((args, kwargs)))

    def _run_change(self, setting: Setting, job: Job, *args: Any) -> None:
        self._is_info_current = False
        info = self.handle.change(
            model_runner.change, job, *args, setting=setting.name, is_default=setting.is_default
        )[0]
        self._update_info(info)
        for warning in info.warnings:
            warnings.warn(warning, stacklevel=1)

    def _catch_up(self) -> None:
        """Undo in the workers what is left of a change that was interrupted."""

    def claim_memory(self, activations: int) -> None:
        """Evict the caller's own models from each GPU on which a rank is short of memory."""
        lacks = functools.partial(self.handle.submit, model_runner.lacks_memory, activations, local=True)
        evict_where_short(self.local_models, self.handle.pool.devices, lambda: lacks().result())

    def _check_call(self, *inputs: Tensor | None) -> None:
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
            raise UnsupportedError(
                f"Gradients do not flow through workers; use torch.no_grad(), or {REMEDY}."
            )
        if hooks := diffusers_hooks(self):
            raise UnsupportedError(
                f"The hook {min(hooks)!r} was put on a proxy and cannot reach the workers; "
                f"call the model's own enable_ method, or {REMEDY}."
            )
        if self.info and (edits := self._config_edits(self.info.config)):
            self.register_to_config(**edits)

    # Stock methods.

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        if not (self.info and self._is_info_current):
            self.wait_until_loaded()
        assert self.info is not None
        return self.info.dtype

    def to(self: S, *args: Any, **kwargs: Any) -> S:
        """Cast the workers' weights. They stay on their own ranks' devices, or wait in host memory."""
        device, dtype, _, memory_format = parse_to_arguments(*args, **kwargs)
        if device is not None and device.type == "meta":
            raise self.refusal("to('meta') cannot drop the weights of")
        if changes := {name: x for name, x in (("dtype", dtype), ("memory_format", memory_format)) if x}:
            self._change("to", Setting(None), **changes)  # Each cast rounds, so none replaces another.
        if device is not None:
            self._device = torch.empty(0, device=device).device
            if device.type == "cpu":
                self.handle.submit(model_runner.offload_to_cpu, local=True).result()
        return self

    def _apply(self: S, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> S:
        """Follow a move or a cast of a module that holds this one."""
        like = convert(torch.empty(0, dtype=self.dtype, device=self.device))
        if like.dtype != self.dtype:
            self.to(like.dtype)
        return self if like.device == self.device else self.to(like.device)

    def cuda(self: S, device: int | torch.device | None = None) -> S:
        return self.to("cuda" if device is None else device)

    cpu = functools.partialmethod(to, "cpu")
    half = functools.partialmethod(to, torch.float16)
    bfloat16 = functools.partialmethod(to, torch.bfloat16)
    float = functools.partialmethod(to, torch.float32)
    double = functools.partialmethod(to, torch.float64)

    def enable_group_offload(self, onload_device: torch.device, *args: Any, **kwargs: Any) -> None:
        names = list(inspect.signature(self.stock.enable_group_offload).parameters)[2:]
        kwargs |= dict(zip(names, args, strict=False))
        if folder := kwargs.get("offload_to_disk_path"):  # The workers keep the folder that they started in.
            kwargs["offload_to_disk_path"] = str(Path(folder).absolute())
        self._change("enable_group_offload", Setting("enable_group_offload"), **kwargs)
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
        self._catch_up()
        with atomic_save(save_directory, kwargs) as draft:
            if problem := self.handle.submit(model_runner.save, draft, kwargs).result()[0]:
                raise OSError(problem)

    def register_to_config(self, **kwargs: Any) -> None:
        self.wait_until_loaded()
        self._change("register_to_config", Setting("config"), **{**self.config, **kwargs})

    def train(self: S, mode: bool = True) -> S:
        if mode != self.training:
            self._change("train", Setting("training", is_default=not mode), mode)
            self.training = mode
        return self

    def requires_grad_(self: S, requires_grad: bool = True) -> S:
        if requires_grad:
            raise self.refusal("requires_grad_() cannot make gradients flow through")
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Do nothing: there are no gradients."""

    # Walks. A loop that found no layers would do nothing, and say nothing.

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Serve `next(model.parameters()).device`, and refuse to go on."""
        yield InputsLike(torch.empty(0, dtype=self.dtype, device=self.device), requires_grad=False)
        raise self.refusal("parameters() cannot walk")

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        """Serve pipelines, which look for offloading hooks in this way. Those are on the proxy itself."""
        if not is_called_by_library():
            raise self.refusal("modules() cannot walk")
        return iter([self])

    def children(self) -> Iterator[nn.Module]:
        if not is_called_by_library():
            raise self.refusal("children() cannot walk")
        return iter(())

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.local_attributes:
            self._check_is_callers(name, "Setting")
            if isinstance(value, (nn.Module, nn.Parameter)):
                raise self.refusal(f"Setting {name!r} cannot add a layer to")
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._check_is_callers(name, "Deleting")
        object.__delattr__(self, name)

    def _check_is_callers(self, name: str, verb: str) -> None:
        """Refuse to touch an attribute of the real model. One that it lacks can only be for the script."""
        if self.info and name in self.info.attributes and not name.startswith("_"):
            raise self.refusal(f"{verb} {name!r} cannot reach")

    @torch.compiler.disable  # torch 2.10 fails in tracing the `raise`, even under `hasattr`.
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise _NoSuchPart(
                f"This {self.stock.__name__} is a proxy for one in worker processes, "
                f"and has no {name!r}; {REMEDY}."
            ) from None

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError(
            f"A {self.stock.__name__} in worker processes cannot be copied or pickled; "
            "load it again with from_pretrained, or use save_pretrained."
        )


def _forwarder(name: str, setting: Setting) -> Callable[..., None]:
    def forward(self: ModelProxy, *args: Any, **kwargs: Any) -> None:
        self._change(name, setting, *args, **kwargs)

    return forward


def _refuser(name: str) -> Callable[..., NoReturn]:
    def refuse(self: ModelProxy, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.refusal(f"{name}() does not work on")

    return refuse
