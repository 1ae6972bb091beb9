"""The base class that makes a stock Wan pipeline run on several ranks, around its own `__call__`."""

import copy
import functools
import inspect
import json
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import accelerate
import torch
from diffusers import AutoencoderKLWan, DiffusionPipeline, ModelMixin, WanTransformer3DModel
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from wan_sp.models.limits import check_request
from wan_sp.models.loading.folders import PARALLEL_MODELS, read_index
from wan_sp.models.loading.key_mapping import EXPERTS
from wan_sp.models.oom import ENCODERS, bytes_of, memory_advice
from wan_sp.models.patching import progress_bar_config, reset_cache
from wan_sp.models.registry import TASKS, model_class_of
from wan_sp.models.source import LOADING_OPTIONS, find_sources, given_files
from wan_sp.models.vae.parallelize import codec_of
from wan_sp.pipelines.executors import Executor, open_executor, proxy_class
from wan_sp.pipelines.lora import PipelineLoraMethods
from wan_sp.pipelines.options import OPTION_NAMES, Options, check_names, with_stock_dtype_name
from wan_sp.pipelines.text_length import warn_if_cut
from wan_sp.sp_backend.atomic import atomic_save
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.errors import InputError, UnsupportedError, WanSPError
from wan_sp.sp_backend.memory import HEADROOM_BYTES
from wan_sp.sp_backend.mesh import own_device
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.pool.pool import Pool

P = TypeVar("P", bound="ParallelPipeline")

_locks = WeakIdKeyDictionary()  # Not on the objects, which could then no longer be copied.
_making = threading.Lock()


@contextmanager
def lock_all(shared: Iterable[object]) -> Iterator[None]:
    """Lock these objects, so that threads take turns at them: a scheduler holds the state of one run."""
    with ExitStack() as held:
        for each in sorted((x for x in shared if x is not None), key=id):  # In one order, or they deadlock.
            with _making:
                lock = _locks.setdefault(each, threading.RLock())
            held.enter_context(lock)
        yield


def with_options(stock_init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a stock `__init__` to take our options too. diffusers reads them from its signature."""
    stock = inspect.signature(stock_init)
    ours = [x.replace(kind=x.KEYWORD_ONLY) for x in inspect.signature(Options).parameters.values()]

    @functools.wraps(stock_init)
    def init(self: "ParallelPipeline", *args: Any, **kwargs: Any) -> None:
        options = Options(**{name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs})
        self._executor = open_executor(options)
        try:
            stock_init(self, *args, **kwargs)  # `__setattr__` prepares each model.
        except BaseException:
            self.close()
            raise
        self.register_to_config(**options.as_config())

    vars(init)["__signature__"] = stock.replace(parameters=[*stock.parameters.values(), *ours])
    return init


def generation(stock_call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a stock `__call__` to run as one generation on the ranks."""
    signature = inspect.signature(stock_call)

    @functools.wraps(stock_call)
    def call(self: "ParallelPipeline", *args: Any, **kwargs: Any) -> Any:
        check_names(kwargs, signature.parameters)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        del bound.arguments["self"]
        executor = self._open_executor()
        models = dict(self._parallel_models())
        with (
            lock_all([self, self.scheduler, *models.values()]),
            memory_advice(executor.options.weight_placement),
        ):
            self._prepare_models()
            if self.vae is not None and executor.is_leader:
                codec_of(self.vae).progress = progress_bar_config(self)
            with executor.generation(self, bound.arguments) as arguments:
                for name in models.keys() & EXPERTS:
                    check_request(arguments, models[name].config, self.vae_scale_factor_spatial)
                    if models[name].is_cache_enabled:  # A call that failed has left its steps there.
                        reset_cache(models[name])
                return stock_call(self, **arguments)

    return call


def run_on_rank0(stock_method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a stock method so that rank 0 runs it, and every rank gets the result."""

    @functools.wraps(stock_method)
    def method(self: "ParallelPipeline", *args: Any, **kwargs: Any) -> Any:
        return self._open_executor().run_on_rank0(lambda: stock_method(self, *args, **kwargs))

    return method


class ParallelPipeline(PipelineLoraMethods, DiffusionPipeline):
    """Mixed into a stock pipeline, it hands the large models to an `Executor`."""

    stock: ClassVar[type[DiffusionPipeline]]
    transformer_cls: ClassVar[type[ModelMixin]] = WanTransformer3DModel
    _executor: Executor | None = None

    @classmethod
    def _model_classes(cls) -> dict[str, type[ModelMixin]]:
        """The stock class of each model that runs over ranks."""
        model_classes = dict.fromkeys(EXPERTS, cls.transformer_cls) | {"vae": AutoencoderKLWan}
        return {name: model_cls for name, model_cls in model_classes.items() if name in cls._keywords()}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PARALLEL_MODELS and value is not None and (model_cls := self._model_classes().get(name)):
            if name in EXPERTS and (found := model_class_of(value) or model_cls) is not model_cls:
                raise InputError(
                    f"The {name} is for {TASKS[found]}, but {type(self).__name__} is for {TASKS[model_cls]}; "
                    "use the pipeline that suits it."
                )
            value = self._open_executor().prepare_model(name, value, model_cls)
        elif name in ENCODERS and isinstance(value, nn.Module) and value is not vars(self).get(name):
            self._open_executor().register_encoder(value)
        super().__setattr__(name, value)

    def _parallel_models(self) -> list[tuple[str, ModelMixin]]:
        return [
            (name, model) for name in self._model_classes() if (model := vars(self).get(name)) is not None
        ]

    def _prepare_models(self) -> None:
        """Apply our options to the models again, since another pipeline may share them with other options."""
        for name, model in self._parallel_models():
            self._open_executor().prepare_model(name, model, self._model_classes()[name])

    def _encoders(self) -> list[nn.Module]:
        return [model for name in ENCODERS if (model := vars(self).get(name)) is not None]

    def _get_t5_prompt_embeds(self, prompt: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        with lock_all([self.tokenizer]):  # It holds the length to cut to, and pipelines may share it.
            embeds = super()._get_t5_prompt_embeds(prompt, *args, **kwargs)
            warn_if_cut(self.tokenizer, prompt, embeds.shape[1])
        return embeds

    def _open_executor(self) -> Executor:
        if self._executor is None:
            raise WanSPError("This pipeline was closed; load it again.")
        return self._executor

    def close(self) -> None:
        """Free what the ranks hold for this pipeline. Workers end with the last pipeline that uses them."""
        executor, self._executor = self._executor, None
        if executor:
            executor.close(self._parallel_models())

    def __deepcopy__(self: P, memo: dict[int, Any]) -> P:
        """Return a pipeline with models of its own, on the same ranks. Models in workers are refused."""
        twin: P = object.__new__(type(self))
        memo[id(self)] = twin
        executor = memo[id(self._executor)] = self._open_executor().for_deep_copy()
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        for encoder in twin._encoders():
            executor.register_encoder(encoder)
        return twin

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    # Loading and saving.

    @classmethod
    def from_pretrained(
        cls: type[P], pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> P:
        """Load a pipeline as stock does, with our options too. Each rank reads the large models itself.

        `transformer`, `transformer_2` and `vae` may each be the path of a single file or original folder.
        """
        model = pretrained_model_name_or_path
        check_names(kwargs, (*cls._keywords(), *LOADING_OPTIONS))
        options = Options(**{name: kwargs[name] for name in OPTION_NAMES if name in kwargs})
        devices = options.pool_devices()
        device_map = kwargs.pop("device_map", None)
        if device_map not in (None, "cuda", "cpu"):
            raise UnsupportedError(f"device_map={device_map!r} cannot place ranks; use the devices option.")
        index = read_index(model, kwargs)
        folder = Path(model if Path(model).is_dir() else cls.download(os.fspath(model), **kwargs)).absolute()

        is_quantizing = kwargs.get("quantization_config") is not None
        if is_quantizing and devices:
            raise UnsupportedError(
                "quantization_config does not reach worker processes; pass an fp8 or GGUF file as the "
                "transformer, or start the script with `wan-sp run`."
            )
        files = given_files(kwargs)
        sources = find_sources(folder, index, kwargs, cls._model_classes())

        with Pool.shared(devices).loading() if devices else nullcontext(), ExitStack() as on_failure:
            for name, source in sources.items():
                if devices:
                    kwargs[name] = proxy_class(source.model_cls).load(Pool.shared(devices), source)
                    on_failure.callback(kwargs[name].handle.close)
                elif name in files or not is_quantizing:
                    kwargs[name] = source.load(own_device(options.devices))
            pipe = super().from_pretrained(str(folder), **with_stock_dtype_name(kwargs))
            on_failure.pop_all()
        pipe.register_to_config(_name_or_path=model)
        return pipe.to(device_map) if device_map else pipe

    @classmethod
    def from_pipe(cls: type[P], pipeline: DiffusionPipeline, **kwargs: Any) -> P:
        """Build a pipeline from another, with our options too. Models already in workers are shared.

        Models keep their dtypes unless one is given, where stock would cast them all to fp32.
        """
        check_names(kwargs, (*cls._keywords(), "torch_dtype", "dtype"))
        dtypes = [dtype for name in ("dtype", "torch_dtype") if (dtype := kwargs.pop(name, None))]
        parts = {**pipeline.config, **pipeline.components, **kwargs}
        if missing := {"tokenizer", "text_encoder", "vae", "scheduler"} - parts.keys():
            raise InputError(f"A {type(pipeline).__name__} has no {min(missing)}; pass a Wan pipeline.")
        pipe = cls(**{name: parts[name] for name in cls._keywords() if name in parts})
        pipe.register_to_config(_name_or_path=pipeline.name_or_path)
        return pipe.to(dtypes[0]) if dtypes else pipe

    @classmethod
    def extract_init_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Refuse unknown keywords. diffusers passes them here, also on the `custom_pipeline` route."""
        check_names(kwargs, (*cls._keywords(), *LOADING_OPTIONS))
        return super().extract_init_dict(config_dict, **kwargs)

    @classmethod
    def _get_signature_types(cls) -> dict[str, tuple[type, ...]]:
        """Return the types that diffusers checks components against. Our options check themselves."""
        return dict.fromkeys(cls._keywords(), (inspect.Signature.empty,)) | cls.stock._get_signature_types()

    @classmethod
    def _keywords(cls) -> list[str]:
        return list(inspect.signature(cls.__init__).parameters)[1:]

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save as stock does, but change no file there until all are written."""
        with atomic_save(save_directory, kwargs) as draft:
            self._save_own_files(draft)  # First, so that `push_to_hub` uploads them too.
            super().save_pretrained(str(draft), *args, **kwargs)

    def _save_own_files(self, folder: Path) -> None:
        """Write the files that a subclass adds to the stock pipeline's."""

    def to_json_string(self) -> str:
        """Describe the pipeline as a stock one, so that plain diffusers opens what is saved."""
        index = {
            name: x for name, x in json.loads(super().to_json_string()).items() if name not in OPTION_NAMES
        }
        index["_class_name"] = self.stock.__name__
        index |= {
            name: ["diffusers", self._model_classes()[name].__name__] for name, _ in self._parallel_models()
        }
        return json.dumps(index, indent=2, sort_keys=True) + "\n"

    # Devices.

    def to(self: P, *args: Any, **kwargs: Any) -> P:
        """Move or cast as stock does. "cuda" means this process's own GPU, and workers stay on theirs."""
        executor = self._open_executor()
        own = executor.own_device
        args = tuple(own(x) if isinstance(x, (str, int, torch.device)) else x for x in args)
        if kwargs.get("device") is not None:
            kwargs["device"] = own(kwargs["device"])
        left_behind = []
        if any(isinstance(x, torch.device) and x != CPU for x in (*args, *kwargs.values())):
            if not executor.is_leader:  # It never runs the encoders.
                left_behind = [name for name in ENCODERS if name in vars(self)]
            elif size := sum(bytes_of(encoder, CPU) for encoder in self._encoders()):
                executor.free_memory(size + HEADROOM_BYTES)
        with ExitStack() as hidden, memory_advice(executor.options.weight_placement):
            for name in left_behind:
                hidden.enter_context(patch_attr(self, name, None))
            return super().to(*args, **kwargs)

    @property
    def device(self) -> torch.device:
        """The device of the large models, since an encoder may have been evicted."""
        on_gpus = [model.device for _, model in self._parallel_models() if model.device != CPU]
        return on_gpus[0] if on_gpus else super().device

    def enable_model_cpu_offload(self, gpu_id: int | None = None, device: Any = None) -> None:
        if target := self._offload_target(gpu_id, device):
            super().enable_model_cpu_offload(device=target)

    def enable_sequential_cpu_offload(self, gpu_id: int | None = None, device: Any = None) -> None:
        """Offload the transformers by block and the encoders by layer. The VAE stays on the device."""
        if target := self._offload_target(gpu_id, device):
            self.remove_all_hooks()
            for name, model in self._parallel_models():
                if name == "vae":
                    model.to(target)
                else:
                    model.enable_group_offload(target, offload_type="leaf_level")
            for encoder in self._encoders():
                accelerate.cpu_offload(encoder, target)

    def _offload_target(self, gpu_id: int | None, device: Any) -> torch.device | None:
        executor = self._open_executor()
        if executor.device.type == "cpu":
            warnings.warn("The ranks run on CPUs, so there is nothing to offload.", stacklevel=3)
            return None
        return executor.own_device(gpu_id if gpu_id is not None else device or "cuda")
