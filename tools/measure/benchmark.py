"""The ways to do a case's work. Each rank sets one up on a model of its own, which shares its weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan, ContextParallelConfig, ModelMixin, WanTransformer3DModel
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from wan_sp.models.patching import CONTEXT_PARALLEL_MESHES
from wan_sp.models.transformer.parallelize import parallelize_transformer
from wan_sp.models.vae.parallelize import codec_of, parallelize_vae
from wan_sp.pipelines.cfg_parallel import CfgParallel
from wan_sp.sp_backend.memory import DeviceMemory
from wan_sp.sp_backend.mesh import Mesh
from wan_sp.sp_backend.patching import patch_attr
from wan_sp.sp_backend.quiet import quiet
from wan_sp.tools.measure.case import Case

TimedFn = Callable[[], Tensor]


class Variant(NamedTuple):
    name: str
    set_up: Callable[[ModelMixin, Case, Mesh], TimedFn]
    is_ours: bool = False
    is_approximate: bool = False
    obstacle: str | None = None
    """Why it cannot run, where that is known beforehand."""


class Workload(NamedTuple):
    name: str
    model_cls: type[ModelMixin]
    variants: Sequence[Variant]
    """The first is stock, which runs on the first rank alone."""


def workloads(case: Case, ranks: int, is_staged: bool) -> list[Workload]:
    stock = "stock diffusers, one rank"
    forward = [
        Variant(stock, _forward),
        Variant("diffusers context parallel", _their_forward, obstacle=_obstacle(case, ranks, is_staged)),
        Variant("wan-sp", _our_forward, is_ours=True),
    ]
    if ranks > 1:
        in_fp8 = partial(_our_forward, fp8_exchange=True)
        forward.append(Variant("wan-sp, fp8 exchange", in_fp8, is_ours=True, is_approximate=True))
    step = [Variant(stock, _step), Variant("wan-sp, CFG parallel", _cfg_parallel_step, is_ours=True)]
    decode = [Variant(stock, _decode), Variant("wan-sp", _our_decode, is_ours=True)]
    return [
        Workload("Forward", WanTransformer3DModel, forward),
        *([] if ranks % 2 else [Workload("Guided step", WanTransformer3DModel, step)]),
        Workload("VAE decode", AutoencoderKLWan, decode),
    ]


def _forward(model: WanTransformer3DModel, case: Case, mesh: Mesh, which: int = 0) -> TimedFn:
    arguments = case.passes(mesh.device)[which]
    return lambda: model(**arguments)[0]


def _our_forward(model: WanTransformer3DModel, case: Case, mesh: Mesh, fp8_exchange: bool = False) -> TimedFn:
    parallelize_transformer(model, mesh, fp8_exchange=fp8_exchange)
    return _forward(model, case, mesh)


def _obstacle(case: Case, ranks: int, is_staged: bool) -> str | None:
    if ranks == 1:
        return "it needs two ranks or more"
    for count, what in ((case.transformer["num_attention_heads"], "heads"), (case.tokens, "tokens")):
        if count % ranks:
            return f"{count:,} {what} do not divide among {ranks} ranks"
    return "on GPUs it needs NCCL, and a GPU for each rank" if is_staged else None


def _their_forward(model: WanTransformer3DModel, case: Case, mesh: Mesh) -> TimedFn:
    config = ContextParallelConfig(ulysses_degree=mesh.sp.size)
    gpus = max(1, torch.cuda.device_count())
    with (
        quiet(),
        patch_attr(torch.accelerator, "device_count", lambda: gpus),  # It divides by that, even on CPUs.
        patch_attr(dist, "broadcast_object_list", lambda *_, **__: None),  # It would unpickle a seed.
    ):
        model.enable_parallelism(config=config)
    # Its groups take after the world, which in a pool is gloo. Give it the backend that ours have.
    link = dist.new_group(backend=dist.get_backend(mesh.sp.device_group))
    for name in CONTEXT_PARALLEL_MESHES:
        if getattr(config, name, None) is None:
            raise NotImplementedError("this version of diffusers cannot be given the same link as wan-sp")
        setattr(config, name, DeviceMesh.from_group(link, mesh.device.type))
    forward = _forward(model, case, mesh)
    return quiet()(lambda: forward().clone())  # Its last collective is awaited only when the result is used.


def _step(model: WanTransformer3DModel, case: Case, mesh: Mesh) -> TimedFn:
    passes = [_forward(model, case, mesh, which) for which in range(2)]
    return lambda: torch.cat([forward() for forward in passes])


class _GuidedStep(NamedTuple):
    """The state of a sampling loop that is in a guided step."""

    current_timestep: int = 0
    do_classifier_free_guidance: bool = True


def _cfg_parallel_step(model: WanTransformer3DModel, case: Case, mesh: Mesh) -> TimedFn:
    """Run the same two passes as `_step`, as a pipeline with `cfg_parallel=True` does under `wan-sp run`."""
    parallelize_transformer(model, mesh)
    both_passes, memory = _step(model, case, mesh), DeviceMemory(mesh.device, mesh.sp.size)

    def step() -> Tensor:
        with CfgParallel(_GuidedStep(), cfg_parallel=True, mesh=mesh, memory=memory).routing([model]):
            return both_passes()

    return step


def _decode(vae: AutoencoderKLWan, case: Case, mesh: Mesh) -> TimedFn:
    latents = case.clip(vae)
    return lambda: vae.decode(latents).sample


def _our_decode(vae: AutoencoderKLWan, case: Case, mesh: Mesh) -> TimedFn:
    parallelize_vae(vae, mesh)
    codec_of(vae).progress["disable"] = True
    return _decode(vae, case, mesh)
