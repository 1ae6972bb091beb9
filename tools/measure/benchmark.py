"""The variants of `wan-sp benchmark`. Each has a model of its own, and they share the weights."""

from collections.abc import Callable, Iterable, Sequence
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
from wan_sp.sp_backend.pool.pool import RemoteHandle
from wan_sp.sp_backend.quiet import quiet
from wan_sp.tools.measure.case import Case
from wan_sp.tools.measure.machine import RankDescription, describe_machine
from wan_sp.tools.measure.on_ranks import Bench, OnRanks, TimedFn
from wan_sp.tools.measure.runner import FP32_TOLERANCE, Outcome, Variant
from wan_sp.tools.measure.table import COLUMNS, cells, markdown

REPEATS = 5
OURS = "wan-sp"
"""How the name of each variant of ours begins."""

_TOLERANCES = {"cpu": FP32_TOLERANCE, "cuda": 0.04}
"""The relative error allowed. GPUs work in bfloat16, and for the VAE in TF32."""
_APPROXIMATE_TOLERANCE = 0.1
"""On four narrow blocks, bfloat16 costs 0.01, the fp8 exchange 0.03, and losing half of the keys 0.2."""

Build = Callable[[ModelMixin, Case, Mesh], TimedFn]


class Workload(NamedTuple):
    name: str
    variants: Sequence[Variant]
    """The first is stock, which runs on the first rank alone."""


def workloads(case: Case, bench: RemoteHandle, is_staged: bool) -> list[Workload]:
    """Return the kinds of work. `bench` is a handle to a `Bench`."""
    ranks, tolerance = len(bench.pool.devices), _TOLERANCES[bench.pool.devices[0].type]
    stock = "stock diffusers, one rank"

    def variant(name: str, build: Build, prepare: Callable[..., TimedFn] = on_transformer) -> Variant:
        return Variant(name, OnRanks(bench, partial(prepare, build, case), is_alone=name == stock), tolerance)

    theirs = variant("diffusers context parallel", their_forward)
    forwards = [
        variant(stock, forward),
        theirs._replace(obstacle=obstacle_to_theirs(case, ranks, is_staged)),
        variant(OURS, our_forward),
    ]
    if ranks > 1:
        in_fp8 = variant(f"{OURS}, fp8 exchange", partial(our_forward, fp8_exchange=True))
        forwards.append(in_fp8._replace(tolerance=_APPROXIMATE_TOLERANCE))
    steps = [variant(stock, _step), variant(f"{OURS}, CFG parallel", _cfg_parallel_step)]
    decodes = [variant(stock, _decode, _on_vae), variant(OURS, _our_decode, _on_vae)]
    return [
        Workload("Forward", forwards),
        *([] if ranks % 2 else [Workload("Guided step", steps)]),
        Workload("VAE decode", decodes),
    ]


def report(case: Case, ranks: Sequence[RankDescription], outcomes: Iterable[tuple[str, Outcome]]) -> str:
    """Return the outcomes, each beside the name of its workload, under a description of the machine."""
    rows = ([work, *cells(outcome, COLUMNS)] for work, outcome in outcomes)
    lines = [
        *describe_machine(ranks),
        f"- Transformer: Wan {case.name}, {case.transformer['num_layers']} of its {case.all_blocks} blocks, "
        f"{str(case.dtype).removeprefix('torch.')}, {case.width}x{case.height}, {case.frames} frames "
        f"({case.tokens:,} tokens)",
        f"- VAE: float32, {case.decoded_frames} frames of that size",
        f"- Random weights; medians of {REPEATS} repeats",
    ]
    return "\n".join([*lines, "", markdown(["Work", "Variant", *COLUMNS], rows)])


def on_transformer(build: Build, case: Case, bench: Bench, mesh: Mesh) -> TimedFn:
    return build(bench.model(WanTransformer3DModel, case.transformer, case.dtype, mesh), case, mesh)


def _on_vae(build: Build, case: Case, bench: Bench, mesh: Mesh) -> TimedFn:
    """The VAE stays in fp32, as in `wan-sp generate`."""
    return build(bench.model(AutoencoderKLWan, case.vae, torch.float32, mesh), case, mesh)


def forward(model: WanTransformer3DModel, case: Case, mesh: Mesh, which: int = 0) -> TimedFn:
    arguments = case.passes(mesh.device)[which]
    return lambda: model(**arguments)[0]


def our_forward(model: WanTransformer3DModel, case: Case, mesh: Mesh, fp8_exchange: bool = False) -> TimedFn:
    parallelize_transformer(model, mesh, fp8_exchange=fp8_exchange)
    return forward(model, case, mesh)


def obstacle_to_theirs(case: Case, ranks: int, is_staged: bool) -> str | None:
    if ranks == 1:
        return "it needs two ranks or more"
    for count, what in ((case.transformer["num_attention_heads"], "heads"), (case.tokens, "tokens")):
        if count % ranks:
            return f"{count:,} {what} do not divide among {ranks} ranks"
    return "on GPUs it needs NCCL, and a GPU for each rank" if is_staged else None


def their_forward(model: WanTransformer3DModel, case: Case, mesh: Mesh) -> TimedFn:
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
    run = forward(model, case, mesh)
    return quiet()(lambda: run().clone())  # Its last collective is awaited only when the result is used.


def _step(model: WanTransformer3DModel, case: Case, mesh: Mesh) -> TimedFn:
    passes = [forward(model, case, mesh, which) for which in range(2)]
    return lambda: torch.cat([run() for run in passes])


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
