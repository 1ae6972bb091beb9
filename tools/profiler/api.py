"""Profile a pipeline or a mesh."""

from collections.abc import Iterator

import torch
from torch import nn

from wan_sp.pipelines.base import ParallelPipeline
from wan_sp.remote import model_runner
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.tools.profiler.collectors import MeshTap, PoolTap
from wan_sp.tools.profiler.profile import Profile

FORWARD, VAE_ROUND = "transformer forward", "VAE round"


def profile(target: ParallelPipeline | Mesh) -> Profile:
    """Start to record the collectives of a pipeline or a mesh, and a pipeline's forwards and VAE rounds.

    Example:
        with wan_sp.profile(pipe) as profile:
            pipe("a heron takes off")
        print(profile)
        profile.write_trace("heron.json")
    """
    if isinstance(target, Mesh):
        return Profile(MeshTap(target))
    if not isinstance(target, ParallelPipeline):
        raise InputError(
            f"A {type(target).__name__} cannot be profiled; "
            "pass a wan-sp pipeline, or a mesh from init_mesh()."
        )
    ranks = target._open_driver().ranks()
    if not isinstance(ranks, Mesh):
        return Profile(PoolTap(ranks, {model_runner.forward: FORWARD, model_runner.run_vae_task: VAE_ROUND}))
    tap = MeshTap(ranks)
    for name, module in _timed_modules(target):
        _time_calls(module, name, tap)
    return Profile(tap)


def _timed_modules(pipe: ParallelPipeline) -> Iterator[tuple[str, nn.Module]]:
    for name, model in pipe._parallel_models():
        if name == "vae":
            yield from ((VAE_ROUND, network) for network in (model.encoder, model.decoder))
        else:
            yield FORWARD, model


def _time_calls(module: nn.Module, name: str, tap: MeshTap) -> None:
    """The hooks lie outside the others, so that a span holds the splitting and the gathering too."""
    recorder = tap.recorder

    @torch.compiler.disable
    def begin(*_: object) -> None:
        recorder.begin_work(name)

    @torch.compiler.disable
    def end(*_: object) -> None:
        recorder.end_work()

    tap.on_close.enter_context(module.register_forward_pre_hook(begin, prepend=True))
    tap.on_close.enter_context(module.register_forward_hook(end, always_call=True))
