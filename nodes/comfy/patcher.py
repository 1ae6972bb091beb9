"""Load, unload and wrap a MODEL's patcher. It is imported at first use, once its names are checked."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import comfy.model_base
import comfy.model_management as management
import comfy.model_patcher
import comfy.patcher_extension
import comfy.sd
import comfy.utils
import torch
from comfy import cli_args
from torch import nn

from wan_sp.nodes.comfy import names as comfy_names
from wan_sp.nodes.comfy.attributes import PREFIX
from wan_sp.nodes.comfy.objects import Patcher
from wan_sp.sp_backend.patching import patch_attr

if TYPE_CHECKING:
    ModelPatcher = Patcher
else:
    ModelPatcher = comfy.model_patcher.ModelPatcher

APPLY_MODEL: str = comfy.patcher_extension.WrappersMP.APPLY_MODEL
PREPARE_SAMPLING: str = comfy.patcher_extension.WrappersMP.PREPARE_SAMPLING
STAYING = {
    ModelPatcher: ("model", "load_device", "offload_device"),
    comfy.model_base.BaseModel: ("diffusion_model",),
    comfy.sd.VAE: (),
    comfy.sd.CLIP: (),
}
"""The objects that load models, and so stay in ComfyUI's process, and what patches read of them."""
TRANSFORMER, COMPUTE_DTYPE = PREFIX, "manual_cast_dtype"
"""The names under which an object patch replaces them."""
COMPILE_KEYS = {
    "comfy_api.torch_helpers.torch_compile.COMPILE_KEY": "torch.compile",
    "comfy_api.torch_helpers.torch_compile.TORCH_COMPILE_KWARGS": "torch_compile_kwargs",
}
"""Each with its last known value, since a model without a compile node must run if it is gone."""
_NO_ALLOCATION_GRAPHS = "disable_comfy_compiler"
"""The flag `--disable-comfy-compiler`. A ComfyUI without allocation graphs lacks it."""


def undo_loading(patcher: Patcher) -> None:
    """Take the weights off the GPU and their patches off them, if a stock sampler has loaded this model."""
    model = patcher.model
    if model.current_weight_patches_uuid is not None or patcher.loaded_size() or patcher.backup:
        patcher.unpatch_model(patcher.offload_device)


def unloaded(patcher: Patcher) -> nn.Module:
    """Return a patcher's transformer, once no patcher has it loaded or patched."""
    loaded = management.current_loaded_models
    others = [each for each in loaded if each.model is None or not patcher.is_clone(each.model)]
    for device in {each.device for each in loaded if each not in others}:
        management.free_memory(1e30, device, keep_loaded=others)
    patcher.unpatch_model(patcher.offload_device)
    return patcher.model.diffusion_model


def copy_plugin_attributes(patcher: Patcher, clone: Patcher) -> None:
    """Give a clone the attributes that a subclass has added, such as ours and ComfyUI-GGUF's."""
    vars(clone).update({name: x for name, x in vars(patcher).items() if name not in vars(clone)})


def makes_a_copy(patcher: Patcher, *args: Any, **kwargs: Any) -> bool:
    """Whether `clone` with these arguments gives a patcher of another model."""
    given = inspect.signature(ModelPatcher.clone).bind_partial(patcher, *args, **kwargs).arguments
    model, *_ = given.get("model_override") or [None if given.get("force_deepcopy") else patcher.model]
    return model is not patcher.model


def has_copies_on_other_gpus(patcher: Patcher) -> bool:
    """Whether ComfyUI's own node for several GPUs has prepared it."""
    return bool(patcher.additional_models.get("multigpu"))


def compile_keys() -> tuple[str, str]:
    """Return the keys under which TorchCompileModel stores its wrapper and its arguments."""
    wrapper, arguments = (comfy_names.find(name, known) for name, known in COMPILE_KEYS.items())
    return wrapper, arguments


def announce_loading(patcher: Patcher, device: torch.device) -> None:
    """Run the callbacks by which nodes change a model once it is loaded."""
    for callback in patcher.get_all_callbacks(comfy.patcher_extension.CallbacksMP.ON_LOAD):
        callback(patcher, device, 0, False, True)


def without_allocation_graph(apply_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An APPLY_MODEL wrapper that keeps a model's forward from opening an allocation graph.

    Such a graph records the GPU allocations of one forward, to replay them in the next. H3 opens one around
    the call that goes to the workers. Here that call has no activations to record, but it evicts other models
    and allocates tensors that outlive it, which ComfyUI itself does only outside a graph.
    """
    with patch_attr(cli_args.args, _NO_ALLOCATION_GRAPHS, True):
        return apply_model(*args, **kwargs)


def needing_no_memory(patcher: Patcher) -> AbstractContextManager[object]:
    """In the block, loading a patcher evicts no model for activations, which only the workers will have."""
    return patch_attr(patcher.model, "memory_required", lambda *_, **__: 0)


def load_on_gpu(patcher: Patcher) -> None:
    management.load_models_gpu([patcher])


@contextmanager
def keeping_object_patches(patcher: Patcher) -> Iterator[None]:
    """Afterwards give the patched attributes the values that they have now. Loading sets them anew."""
    values = {name: comfy.utils.get_attr(patcher.model, name) for name in patcher.object_patches}
    yield
    for name, value in values.items():
        comfy.utils.set_attr(patcher.model, name, value)


def is_gguf_packs(kind: object) -> bool:
    """Whether it is the class of ComfyUI-GGUF's patchers. The workers load its models by its own code."""
    return getattr(kind, "__name__", None) == "GGUFModelPatcher"
