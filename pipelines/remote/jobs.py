"""The workers' side: building a model, moving it, and calling it."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKLWan, ModelMixin, WanTransformer3DModel
from diffusers.hooks.group_offloading import _maybe_remove_and_reapply_group_offloading
from diffusers.utils.logging import disable_progress_bar
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file
from torch import Tensor

from wan_sp.pipelines.ambient import Ambient
from wan_sp.pipelines.transformer.parallelize import parallelize_transformer
from wan_sp.pipelines.vae.geometry import Geometry
from wan_sp.pipelines.vae.runner import Runner
from wan_sp.pipelines.vae.stream import Task
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.pool.worker import Worker


class Facts(NamedTuple):
    """What a stand-in tells its caller about the model."""

    config: dict[str, Any]
    dtype: torch.dtype
    peft_config: dict[str, Any] | None
    active_adapters: list[str]


def skeleton(kind: type[ModelMixin], config: dict[str, Any]) -> ModelMixin:
    """The model with no weights."""
    with init_empty_weights():
        return kind.from_config(config)


def load(worker: Worker, kind: type[ModelMixin], folder: Path, options: dict[str, Any]) -> ModelMixin:
    dtype = options["torch_dtype"] or torch.float32
    size = skeleton(kind, kind.load_config(folder)).num_parameters() * dtype.itemsize
    device = _first_home(worker, size)
    disable_progress_bar()
    return kind.from_pretrained(folder, device_map=None if device == CPU else {"": device}, **options)


def receive(worker: Worker, kind: type[ModelMixin], config: dict[str, Any], file: Path) -> ModelMixin:
    """Rebuild a model that was handed over, with each tensor in the dtype that it had."""
    model = skeleton(kind, config)
    tensors = load_file(file, device=str(_first_home(worker, file.stat().st_size)))
    for name, _ in list(model.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensors[name])
    model.load_state_dict({name: tensors[name] for name in model.state_dict()}, assign=True)
    return model.eval()


def describe(worker: Worker, model: ModelMixin) -> Facts:
    adapted = next((module for module in model.modules() if isinstance(module, BaseTunerLayer)), None)
    active = list(adapted.active_adapters) if adapted else []
    return Facts(dict(model.config), model.dtype, getattr(model, "peft_config", None), active)


def apply(worker: Worker, model: ModelMixin, method: str, args: Any, kwargs: dict[str, Any]) -> Facts:
    if method == "enable_group_offload":
        # Each rank loads onto its own device, and only a GPU has streams.
        streams = {} if worker.mesh.device.type == "cuda" else {"use_stream": False, "record_stream": False}
        kwargs = {**kwargs, "onload_device": worker.mesh.device, **streams}
    getattr(model, method)(*args, **kwargs)
    if method == "load_lora_adapter":  # Stock does this only for a model that it finds in a pipeline.
        _maybe_remove_and_reapply_group_offloading(model)
    torch.cuda.empty_cache()  # The caller may share this GPU, and cannot use what we have cached.
    return describe(worker, model)


def park(worker: Worker, model: ModelMixin) -> None:
    """Move the weights to host memory until the next call."""
    if model.device != CPU:
        model.to(CPU)
        torch.cuda.empty_cache()


def save(worker: Worker, model: ModelMixin, folder: Path, options: dict[str, Any]) -> None:
    if worker.mesh.sp.is_leader:
        model.save_pretrained(folder, **options)


def forward(
    worker: Worker, model: WanTransformer3DModel, arguments: dict[str, Any], ambient: Ambient
) -> Tensor | None:
    device = _wake(worker, model)
    parallelize_transformer(model, worker.mesh)  # Each call chooses its ranks.
    arguments = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in arguments.items()}
    with ambient.applied(device):
        (sample,) = model(**arguments, return_dict=False)
    return sample if worker.mesh.sp.is_leader else None


def run_vae_task(worker: Worker, key: int, geometry: Geometry, task: Task, ambient: Ambient) -> Tensor:
    """Each rank gets only its own piece of the clip, and gives back only its own."""
    vae: AutoencoderKLWan = worker.residents[key]
    device = _wake(worker, vae)
    if Runner not in worker.state:
        worker.state[Runner] = Runner(vae, geometry, worker.mesh.sp)
    with ambient.applied(device):
        return worker.state[Runner].run(task._replace(x=task.x.to(device)))


def _first_home(worker: Worker, size: int) -> torch.device:
    """Load straight onto the GPU, so that host memory does not hold a copy for each rank.

    Weights that do not fit wait in host memory, since the script may yet ask for offloading.
    """
    device = worker.mesh.device
    return device if device.type == "cuda" and size < 0.9 * torch.cuda.mem_get_info(device)[0] else CPU


def _wake(worker: Worker, model: ModelMixin) -> torch.device:
    """Bring a model to this rank's device. If it does not fit, idle transformers wait in host memory."""
    if model.device != worker.mesh.device:
        torch.cuda.empty_cache()
        if _first_home(worker, model.get_memory_footprint()) == CPU:
            for other in worker.residents.values():
                if isinstance(other, WanTransformer3DModel):
                    park(worker, other)
        model.to(worker.mesh.device)
    return worker.mesh.device
