"""What the MODEL alone uses of ComfyUI's patcher. It is imported at first use, once its names are checked."""

from collections.abc import Callable
from typing import Any

import comfy.model_patcher
import comfy.patcher_extension
import comfy.sd
import torch
from comfy import cli_args

from wan_sp.sp_backend.patching import patch_attr

ModelPatcher: Any = comfy.model_patcher.ModelPatcher
APPLY_MODEL: str = comfy.patcher_extension.WrappersMP.APPLY_MODEL
PREPARE_SAMPLING: str = comfy.patcher_extension.WrappersMP.PREPARE_SAMPLING
STAYING = {ModelPatcher: ("model", "load_device", "offload_device"), comfy.sd.VAE: (), comfy.sd.CLIP: ()}
"""The objects that load models, and so stay in ComfyUI's process, and what patches read of them."""
_NO_ALLOCATION_GRAPHS = "disable_comfy_compiler"
"""The flag `--disable-comfy-compiler`. A ComfyUI without allocation graphs lacks it."""


def announce_loading(patcher: Any, device: torch.device) -> None:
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
