"""Profile a pipeline or a mesh."""

from collections.abc import Callable

import torch
from torch import nn

from wan_sp.models.vae.parallelize import VAE_ROUND
from wan_sp.pipelines.base import ParallelPipeline
from wan_sp.remote import model_runner
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.tools.profiler.collectors import MeshCollector, PoolCollector
from wan_sp.tools.profiler.profile import Profile

FORWARD = "transformer forward"


def profile(target: ParallelPipeline | Mesh) -> Profile:
    """Start to record the collectives of a pipeline or a mesh, and a pipeline's forwards and VAE rounds.

    Example:
        with wan_sp.profile(pipe) as profile:
            pipe("a heron takes off")
        print(profile)
        profile.write_trace("heron.json")
    """
    if isinstance(target, Mesh):
        return Profile(MeshCollector(target))
    if not isinstance(target, ParallelPipeline):
        raise InputError(
            f"A {type(target).__name__} cannot be profiled; "
            "pass a wan-sp pipeline, or a mesh from init_mesh()."
        )
    ranks = target._open_executor().ranks()
    if not isinstance(ranks, Mesh):
        labels: dict[Callable[..., object], str] = {
            model_runner.forward: FORWARD,
            model_runner.run_vae_clip: VAE_ROUND,
            model_runner.run_vae_task: VAE_ROUND,
        }
        return Profile(PoolCollector(ranks, labels))
    collector = MeshCollector(ranks)
    for name, model in target._parallel_models():
        if name != "vae":  # That records its own rounds.
            _time_calls(model, FORWARD, collector)
    return Profile(collector)


def _time_calls(module: nn.Module, name: str, collector: MeshCollector) -> None:
    """Record a span for each call of the module, outside its other hooks, so with sharding and gathering."""
    recorder = collector.recorder

    @torch.compiler.disable
    def begin(*_: object) -> None:
        recorder.begin_work(name)

    @torch.compiler.disable
    def end(*_: object) -> None:
        recorder.end_work()

    collector.on_close.enter_context(module.register_forward_pre_hook(begin, prepend=True))
    collector.on_close.enter_context(module.register_forward_hook(end, always_call=True))
