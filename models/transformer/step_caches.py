"""Make diffusers' step caches work on several ranks: all skip the steps that one process would.

What a cache stores belongs to single tokens, so each rank keeps its own. Only a decision that looks
at values needs the other ranks. TaylorSeer and Pyramid Attention Broadcast go by a schedule.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from wan_sp.models.patching import (
    FIRST_BLOCK_CACHE_DECISION,
    MAG_CACHE_CALIBRATION,
    cache_config_of,
    diffusers_hooks,
)
from wan_sp.models.transformer.layout import TokenLayout
from wan_sp.sp_backend.errors import UnsupportedError

# By name, since older releases of diffusers lack some.
_KNOWN = {
    "FirstBlockCacheConfig": "first_block_cache",
    "MagCacheConfig": "mag_cache",
    "SeaCacheConfig": "sea_cache",
    "TaylorSeerCacheConfig": "taylorseer_cache",
    "PyramidAttentionBroadcastConfig": "pyramid_attention_broadcast",
    "FasterCacheConfig": "faster_cache",
    "TextKVCacheConfig": "text_kv_cache",
}
ACROSS_PASSES = {"PyramidAttentionBroadcastConfig", "FasterCacheConfig"}
"""These keep one state for the guided and the unguided pass. The others keep one for each."""


class ShardedForward(NamedTuple):
    """A forward that is under way."""

    layout: TokenLayout
    whole: Mapping[str, Any]
    """Its arguments, as they were given."""


class ShardingHooks(Protocol):
    current: ShardedForward | None


def is_cache_hook(hook: object) -> bool:
    return _home_of(hook) in _KNOWN.values()


def caches_on(model: nn.Module) -> set[str]:
    """Return the config names of the model's step caches, including one applied by its own function."""
    homes = {_home_of(hook) for module in model.modules() for hook in diffusers_hooks(module).values()}
    kinds = {kind.__name__ for kind in type(cache_config_of(model)).__mro__}
    return {name for name, home in _KNOWN.items() if name in kinds or home in homes}


def _home_of(hook: object) -> str:
    return type(hook).__module__.removeprefix("diffusers.hooks.")


def check_cache(config: Any) -> None:
    kinds = {kind.__name__ for kind in type(config).__mro__}
    if kinds.isdisjoint(_KNOWN):
        raise UnsupportedError(
            f"The step cache {type(config).__name__} is not known to work over ranks; "
            "use FirstBlockCacheConfig or MagCacheConfig, or sp_degree=1."
        )
    if "FasterCacheConfig" in kinds:
        _check_faster_cache(config)


def _check_faster_cache(settings: Any) -> None:
    if not settings.is_guidance_distilled:
        raise UnsupportedError(
            "FasterCache needs both guidance passes in one batch, and whole frames on one rank; "
            "set is_guidance_distilled=True, which caches only attention, or use another cache."
        )


def cache_settings(model: nn.Module) -> dict[str, object]:
    """Return the step cache's settings, in a form that can be compared between ranks."""
    config = cache_config_of(model)
    fields = vars(config) if dataclasses.is_dataclass(config) else {}
    plain = {
        name: x.tolist() if isinstance(x, Tensor) else x for name, x in fields.items() if not callable(x)
    }
    return {"the step cache": config and type(config).__name__} | {f"its {k}": x for k, x in plain.items()}


def share_decisions(model: Any, hooks: ShardingHooks) -> None:
    """Patch the model's step caches so that all ranks decide alike.

    It runs before each forward, since a cache may be enabled at any time.
    """
    for module in (model, model.blocks[0], model.blocks[-1]):
        for hook in diffusers_hooks(module).values():
            kind = type(hook).__name__
            if kind == "FasterCacheDenoiserHook":
                _check_faster_cache(hook)
            elif kind == "FBCHeadBlockHook":
                _FirstBlockChange.install(hook, hooks)
            elif kind == "MagCacheBlockHook":
                _MagnitudeRatio.install(hook, hooks)
            elif kind == "SeaCacheRootHook" and hook.raw_vision_callback:
                _WholeLatents.install(hook, hooks)
                _LeadersGate.install(hook.shared_state, hooks)


class _Shared:
    """Replaces one method of a step cache. Outside a sharded forward it calls the stock one."""

    method: ClassVar[str]

    def __init__(self, owner: Any, stock: Callable[..., Any], hooks: ShardingHooks) -> None:
        self.owner, self.stock, self.hooks = owner, stock, hooks

    @classmethod
    def install(cls, owner: Any, hooks: ShardingHooks) -> None:
        if isinstance(present := getattr(owner, cls.method), cls):
            present.hooks = hooks
        else:
            setattr(owner, cls.method, cls(owner, present, hooks))

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        split = self.hooks.current
        return self.over_ranks(split, *args) if split else self.stock(*args)

    over_ranks: Callable[..., Any]


class _FirstBlockChange(_Shared):
    method = FIRST_BLOCK_CACHE_DECISION

    def over_ranks(self, split: ShardedForward, residual: Tensor) -> bool:
        before = self.owner.state_manager.get_state().head_block_residual
        if before is None:
            return True
        local = torch.stack([x.abs().mean(dtype=torch.float32) for x in (residual - before, before)])
        change, size = _mean_over_ranks(local.tolist(), split.layout).to(residual.dtype)
        return (change / size).item() > self.owner.threshold


class _MagnitudeRatio(_Shared):
    method = MAG_CACHE_CALIBRATION

    def over_ranks(self, split: ShardedForward, state: Any, residual: Tensor) -> None:
        self.stock(state, residual)
        state.calibration_ratios[-1] = _mean_over_ranks(state.calibration_ratios[-1:], split.layout).item()


class _WholeLatents(_Shared):
    method = "raw_vision_callback"

    def over_ranks(self, split: ShardedForward, model: nn.Module, *own: object) -> Any:
        return self.stock(model, (), dict(split.whole))


class _LeadersGate(_Shared):
    """Makes all ranks follow the leader's decision, since different GPUs may round the same latents apart."""

    method = "resolve_gate"

    def over_ranks(self, split: ShardedForward, state: Any, *rest: object) -> bool:
        own = self.stock(state, *rest), state.accumulated_distance
        state.gate_should_compute, state.accumulated_distance = split.layout.group.broadcast_object(own)
        return state.gate_should_compute


def _mean_over_ranks(means: list[float], layout: TokenLayout) -> Tensor:
    """Combine each rank's means over its own tokens into global means, identical on every rank."""
    by_rank = zip(layout.group.all_gather_object(means), layout.tokens, strict=True)
    sums = [torch.tensor(x, dtype=torch.float64, device="cpu") * tokens for x, tokens in by_rank if tokens]
    return torch.stack(sums).sum(0) / sum(layout.tokens)
