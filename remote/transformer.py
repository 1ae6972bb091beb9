"""The proxies for transformers."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from diffusers import (
    ModelMixin,
    WanAnimateTransformer3DModel,
    WanTransformer3DModel,
    WanVACETransformer3DModel,
)
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from wan_sp.models.cfg_scheduler import CfgScheduler
from wan_sp.models.patching import RESET_CACHE, cache_config_of
from wan_sp.models.transformer.input_checks import check_dtypes, check_inputs, output_shape
from wan_sp.models.transformer.lora_methods import METHODS as LORA_METHODS
from wan_sp.models.transformer.memory_estimate import ForwardShape
from wan_sp.models.transformer.weights import WeightOptions
from wan_sp.models.uncompiled import uncompiled
from wan_sp.remote import model_runner
from wan_sp.remote.async_tensor import PendingTensor
from wan_sp.remote.call_settings import CallSettings
from wan_sp.remote.changes import check_unpatched
from wan_sp.remote.loras import RemoteLoras
from wan_sp.remote.proxy import ModelProxy, Setting
from wan_sp.remote.step_cache import CacheStep, Context, portable
from wan_sp.sp_backend.errors import InputError, WanSPError, WorkerError
from wan_sp.sp_backend.pool.pool import RemoteHandle
from wan_sp.sp_backend.torch_settings import output_dtype

_FORWARDED = {
    "set_attention_backend": Setting("set_attention_backend"),
    "reset_attention_backend": Setting("set_attention_backend", is_default=True),
    "fuse_qkv_projections": Setting("fused projections"),
    "unfuse_qkv_projections": Setting("fused projections", is_default=True),
}
_KEPT = frozenset({*LORA_METHODS, "enable_lora_hotswap"})  # Any LoRA can be swapped without preparing.


class BaseTransformerProxy(ModelProxy):
    fp8_exchange = False
    cfg_scheduler: CfgScheduler | None = None
    """Set during a pipeline call that may use CFG parallel."""
    other_expert_key: int | None = None
    """During a pipeline call, the key of the expert that takes turns with this one."""
    _has_claimed = False
    _has_run_cfg_parallel = False
    _options: WeightOptions | None = None
    _cache_config: Any = None
    _cache_context: Context | None = None
    _cache_holders: list[int] | None = None  # The workers whose step caches are not empty.

    def __init__(self, handle: RemoteHandle) -> None:
        super().__init__(handle)
        self.loras = RemoteLoras(self)
        for name in LORA_METHODS:
            setattr(self, name, getattr(self.loras, name))

    @uncompiled("torch.compile cannot reach the workers in this way; call compile_repeated_blocks().")
    def forward(self, *args: Any, **kwargs: Any) -> Transformer2DModelOutput | tuple[Tensor]:
        """Start the stock forward in the workers, and return without waiting for it."""
        check_unpatched(self.stock)
        arguments = inspect.signature(self.stock.forward).bind(self, *args, **kwargs).arguments
        del arguments["self"]
        return_dict = arguments.pop("return_dict", True)
        check_inputs(self.config, arguments)
        check_dtypes(self.dtype, arguments)
        if not inspect.isbuiltin(F.scaled_dot_product_attention):
            warnings.warn(
                "scaled_dot_product_attention was replaced in this process, but the workers use torch's own; "
                "choose their kernel with transformer.set_attention_backend(), such as 'sage'.",
                stacklevel=1,
            )
        self._catch_up()
        self.loras.run_forward(arguments)
        cfg_rank = None
        if self.cfg_scheduler:
            cfg_rank = self.cfg_scheduler.next_cfg_rank(self, lambda: self.fits_cfg_parallel(arguments))
        sample = self._start(arguments, cfg_rank)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def _start(self, arguments: dict[str, Any], cfg_rank: int | None) -> PendingTensor:
        """Submit a forward to all the ranks, or to one CFG group, and return its pending output."""
        x = arguments["hidden_states"]
        self._check_call(*(each for each in arguments.values() if isinstance(each, Tensor)))
        if not self._has_claimed:  # Only once, since it waits for the workers.
            self._has_claimed = True
            self._claim_for(ForwardShape.of(arguments), is_cfg_parallel=cfg_rank is not None)
        self._has_run_cfg_parallel |= cfg_rank is not None
        parallel = model_runner.ParallelConfig(
            self.speeds, self.fp8_exchange, self._has_run_cfg_parallel, self.other_expert_key
        )
        step = self._cache_config and CacheStep.of(self._cache_config, self._cache_context)
        results = self.handle.submit(
            model_runner.forward,
            arguments,
            CallSettings.capture(x.device),
            parallel,
            step,
            cfg_rank=cfg_rank,
        )
        if step:
            self._check_cache_holders()
        return PendingTensor(
            lambda: results.result()[0], output_shape(self.config, x), output_dtype(x), x.device
        )

    def _catch_up(self) -> None:
        self.loras.catch_up()

    def fits_cfg_parallel(self, arguments: dict[str, Any]) -> bool:
        """Whether every rank has the memory for CFG parallel, after evicting the caller's own models."""
        video = ForwardShape.of(arguments)
        self._claim_for(video, is_cfg_parallel=True)
        return all(
            self.handle.submit(
                model_runner.has_memory_for_cfg_parallel, video, self.speeds, local=True
            ).result()
        )

    def _claim_for(self, video: ForwardShape, is_cfg_parallel: bool) -> None:
        share = max(self.speeds) / sum(self.speeds) * (1 + is_cfg_parallel)
        self.claim_memory(video.activation_bytes(self, min(1, share)))

    def compile_repeated_blocks(self, **options: Any) -> None:
        self._change("compile_repeated_blocks", Setting("compile"), **options)

    compile = compile_repeated_blocks

    def set_up(self, options: WeightOptions) -> None:
        """Apply the weight options, and reset the state of the last generation. Call it before each."""
        self._has_claimed = self._has_run_cfg_parallel = False
        if options != self._options:
            self._options = None  # If the wait is cancelled, the workers make the change all the same.
            self._run_change(Setting("weights"), model_runner.set_up, options)
            self._options = options

    @property
    def attn_processors(self) -> Any:
        """Refuse by name. The stock property would return an empty dict."""
        return self.__getattr__("attn_processors")

    # Step caches.

    def enable_cache(self, config: Any) -> None:
        if self._cache_config is not None:
            raise InputError(f"{type(self._cache_config).__name__} is enabled; call disable_cache() first.")
        self._switch_cache(config, "enable_cache", portable(config))

    def disable_cache(self) -> None:
        self._switch_cache(None, "disable_cache")

    def _switch_cache(self, config: Any, method: str, *args: Any) -> None:
        self.wait_until_loaded()
        before, self._cache_config, self._cache_holders = self._cache_config, config, None
        try:
            self._change(method, Setting("step cache", is_default=config is None), *args)
        except WanSPError:
            self._cache_config = before
            raise

    @contextmanager
    def cache_context(self, name: str, **kwargs: Any) -> Iterator[None]:
        self._cache_context = name, kwargs
        try:
            yield
        finally:
            self._cache_context = None

    def _reset_stateful_cache(self, recurse: bool = True) -> None:
        self._cache_holders = None
        if self._cache_config is not None:
            self.handle.submit(model_runner.call, RESET_CACHE, (recurse,), {}, local=True)

    def _check_cache_holders(self) -> None:
        """Raise if the workers that held the step cache were replaced, which a custom loop would miss."""
        workers = self.handle.pool.pids
        if workers and self._cache_holders not in (None, workers):
            self._reset_stateful_cache()
            raise WorkerError("A worker died and its step cache was lost; start the loop again.")
        self._cache_holders = workers or None

    def _copy_settings(self, model: ModelMixin) -> None:
        super()._copy_settings(model)
        if model.is_cache_enabled:
            self.enable_cache(cache_config_of(model))


class TransformerProxy(BaseTransformerProxy, WanTransformer3DModel, kept=_KEPT, forwarded=_FORWARDED):
    stock = WanTransformer3DModel


class VACEProxy(BaseTransformerProxy, WanVACETransformer3DModel, kept=_KEPT, forwarded=_FORWARDED):
    stock = WanVACETransformer3DModel


class AnimateProxy(BaseTransformerProxy, WanAnimateTransformer3DModel, kept=_KEPT, forwarded=_FORWARDED):
    stock = WanAnimateTransformer3DModel


def proxy_for(model_cls: type[ModelMixin]) -> type[BaseTransformerProxy]:
    return next(each for each in (TransformerProxy, VACEProxy, AnimateProxy) if each.stock is model_cls)
