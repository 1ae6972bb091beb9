"""The jobs that workers run for a proxy: building a model, moving it, and calling it."""

import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import AutoencoderKLWan, ModelMixin, WanTransformer3DModel
from diffusers.utils.logging import disable_progress_bar
from safetensors import SafetensorError
from torch import Tensor

from wan_sp.models.loading.checkpoint import Checkpoint
from wan_sp.models.registry import blocks_of, model_class_of
from wan_sp.models.source import Source, assemble
from wan_sp.models.transformer.compile import compile_blocks
from wan_sp.models.transformer.frame_metadata import with_session_cache
from wan_sp.models.transformer.memory_estimate import ForwardShape, fits_cfg_parallel
from wan_sp.models.transformer.parallelize import parallelize_transformer, set_mesh
from wan_sp.models.transformer.weight_placement import placement_of
from wan_sp.models.transformer.weights import WeightOptions, set_up_weights
from wan_sp.models.vae.codec import clamped
from wan_sp.models.vae.layers import describe as describe_vae
from wan_sp.remote.call_settings import CallSettings
from wan_sp.remote.step_cache import CacheStep
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.gpu_visibility import to_parents
from wan_sp.sp_backend.partition import Speeds
from wan_sp.sp_backend.pool.host_writer import HostWriter
from wan_sp.sp_backend.pool.shared_tensor import SharedTensor
from wan_sp.sp_backend.pool.worker import Worker
from wan_sp.vae.network import Network
from wan_sp.vae.runner import VaeRunner, run_clip
from wan_sp.vae.schedule import SplitOptions
from wan_sp.vae.stream import Task
from wan_sp.weights.files import open_weights
from wan_sp.weights.fingerprint import Fingerprint, check_unchanged


class ModelInfo(NamedTuple):
    """What a proxy knows about its model."""

    config: dict[str, Any]
    dtype: torch.dtype
    attributes: frozenset[str]
    """The names of its layers, tensors and other attributes."""
    warnings: list[str]
    """Those of the latest change."""


class ParallelConfig(NamedTuple):
    """How the ranks share one forward."""

    speeds: Speeds
    fp8_exchange: bool
    weights_by_cfg_group: bool
    """Keep weights sharded by CFG group even for unguided steps, to avoid resharding."""
    other_expert: int | None = None
    """The key of the model that takes turns with this one."""


class VaeClip(NamedTuple):
    """What a worker needs to get ready for a clip."""

    encodes: bool
    with_patches: bool
    activation_bytes: int
    call_settings: CallSettings


def load(worker: Worker, source: Source, fingerprint: Fingerprint) -> ModelMixin:
    """Load a model from the very files that the caller saw, also when it is loaded again."""
    disable_progress_bar()
    check_unchanged([source.path], fingerprint)
    model = source.load(worker.mesh.device)
    check_unchanged([source.path], fingerprint)
    return _prepared(model, worker)


def receive(worker: Worker, model_cls: type[ModelMixin], config: dict[str, Any], file: Path) -> ModelMixin:
    """Rebuild a model that the caller exported, with each tensor in the dtype that it had."""
    stored = open_weights(file)
    model = assemble(Checkpoint(stored, model_cls, config, stored.tensors, {}), None)
    for name, _ in list(model.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, stored.tensors[name].clone())
    return _prepared(model.to(worker.mesh.device), worker)


def _prepared(model: ModelMixin, worker: Worker) -> ModelMixin:
    """Set a new model up, once. A proxy cannot replace its attention processors, so that lasts."""

    @torch.compiler.disable
    def check_cancelled(*_: object) -> None:
        worker.check_cancelled()

    if model_class_of(model):
        parallelize_transformer(model, worker.mesh)
        for block in blocks_of(model)[1:]:
            block.register_forward_pre_hook(check_cancelled, prepend=True)
    return model


def describe(worker: Worker, model: ModelMixin) -> ModelInfo:
    return ModelInfo(dict(model.config), model.dtype, frozenset(dir(model)) - set(dir(type(model))), [])


def change(worker: Worker, model: ModelMixin, job: Any, *args: Any) -> ModelInfo:
    """Run a job that alters the model. Its warnings are for the caller to give, once."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        job(worker, model, *args)
    torch.cuda.empty_cache()  # The caller may share this GPU, and cannot use what we have cached.
    return describe(worker, model)._replace(warnings=[str(each.message) for each in caught])


def call(worker: Worker, model: ModelMixin, method: str, args: Any, kwargs: dict[str, Any]) -> None:
    if method == "enable_group_offload":
        # Each rank loads onto its own device, and only a GPU has streams.
        streams = {} if worker.mesh.device.type == "cuda" else {"use_stream": False, "record_stream": False}
        kwargs = {**kwargs, "onload_device": worker.mesh.device, **streams}
    if method == "compile_repeated_blocks":
        compile_blocks(model, *args, **kwargs)
    else:
        getattr(model, method)(*args, **kwargs)


def set_up(worker: Worker, model: WanTransformer3DModel, options: WeightOptions) -> None:
    set_up_weights(model, options, worker.mesh.sp, worker.memory)


def lacks_memory(worker: Worker, model: ModelMixin, activations: int) -> bool:
    if placement := placement_of(model):
        return placement.lacks(placement.group.size, placement.wanted, placement.demand(activations))
    return worker.memory.free_bytes() < activations


def has_memory_for_cfg_parallel(
    worker: Worker, model: ModelMixin, video: ForwardShape, speeds: Speeds
) -> bool:
    worker.set_speeds(speeds)
    return fits_cfg_parallel(model, video, worker.mesh, worker.memory)


def free_memory(worker: Worker, device: str, size: int) -> None:
    """Evict models from `device` for the caller, which shares it. As a name, it keeps the caller's number."""
    if str(to_parents(worker.mesh.device)) == device:
        worker.memory.evict_until(size)
        torch.cuda.empty_cache()


def offload_to_cpu(worker: Worker, model: ModelMixin) -> None:
    """Move the model to host memory until its next call."""
    if model.device != CPU:
        model.to(CPU)
        torch.cuda.empty_cache()


def save(worker: Worker, model: ModelMixin, folder: Path, options: dict[str, Any]) -> str | None:
    """Save the model on the leader. A disk error is returned, not raised, so that the workers live on."""
    try:
        if worker.mesh.sp.is_leader:
            model.save_pretrained(folder, **options)
    except (OSError, SafetensorError) as error:
        return str(error)
    return None


def forward(
    worker: Worker,
    model: WanTransformer3DModel,
    arguments: dict[str, Any],
    call_settings: CallSettings,
    parallel: ParallelConfig,
    cache: CacheStep | None = None,
) -> Tensor | None:
    """Run one transformer forward on this rank. Only the leader returns the output."""
    device = _move_to_device(worker, model)
    worker.set_speeds(parallel.speeds)
    # Each call names its own ranks (all, or one CFG group) and options: pipelines may share the model.
    set_mesh(model, worker.mesh, parallel.fp8_exchange)
    if placement := placement_of(model):
        placement.join(
            (parallel.weights_by_cfg_group and worker.mesh.cfg_group) or worker.mesh.sp, worker.memory
        )
        other = None if parallel.other_expert is None else worker.objects.get(parallel.other_expert)
        placement.expect(None if other is None else placement_of(other))
    arguments = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in arguments.items()}
    with (
        call_settings.applied(device),
        cache.applied(model) if cache else nullcontext(),
    ):
        (sample,) = model(**with_session_cache(arguments, worker.state), return_dict=False)
    return sample if worker.mesh.sp.is_leader else None


def run_vae_clip(
    worker: Worker,
    vae: AutoencoderKLWan,
    clip: VaeClip,
    options: SplitOptions,
    speeds: Speeds,
    x: SharedTensor,
    out: SharedTensor,
    done: SharedTensor,
) -> None:
    """Write this rank's pieces of a whole clip's result to `out`, and count their values in `done`."""
    network = _prepare_vae(worker, vae, clip)
    worker.set_speeds(speeds)
    group = worker.mesh.sp
    pieces = run_clip(network, x.tensor, group, options, dtype=out.dtype, before_round=worker.check_cancelled)
    with clip.call_settings.applied(group.device), HostWriter() as writer:
        for index, tensor in pieces:
            writer.write(out.tensor[index], clamped(network, tensor.contiguous()))
            done.tensor[group.rank] += tensor.numel()


def run_vae_task(
    worker: Worker, key: int, clip: VaeClip, task: Task, x: SharedTensor, out: SharedTensor
) -> None:
    """Run this rank's shard `x` of one round of a stream, and write its result to `out`."""
    vae: AutoencoderKLWan = worker.objects[key]
    if VaeRunner not in worker.state:
        worker.state[VaeRunner] = VaeRunner(_prepare_vae(worker, vae, clip), worker.mesh.sp, out.dtype)
    with clip.call_settings.applied(worker.mesh.device):
        out.tensor.copy_(worker.state[VaeRunner].run(task._replace(x=x.tensor)).contiguous())


def _prepare_vae(worker: Worker, vae: AutoencoderKLWan, clip: VaeClip) -> Network:
    _move_to_device(worker, vae)
    torch.cuda.empty_cache()  # The caller needs room for the video.
    worker.memory.evict_until(clip.activation_bytes)
    network = describe_vae(vae, clip.encodes)
    return network if clip.with_patches else network.without_patches()


def _move_to_device(worker: Worker, model: ModelMixin) -> torch.device:
    if model.device != worker.mesh.device:
        model.to(worker.mesh.device)
    return worker.mesh.device
