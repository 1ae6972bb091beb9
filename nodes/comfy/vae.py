"""What the VAE alone uses of ComfyUI's internals. It is imported at first use, once its names are checked."""

import logging
from typing import TYPE_CHECKING

import comfy.model_patcher
import comfy.sd
import torch
from torch import nn

from wan_sp.nodes.comfy.objects import VAE, Patcher
from wan_sp.weights.files import MappedStateDict

if TYPE_CHECKING:
    ModelPatcher = Patcher
else:
    ModelPatcher = comfy.model_patcher.ModelPatcher

WAN_LAYERS = ("encoder", "decoder", "conv1", "conv2")
"""The children of ComfyUI's Wan VAE."""


def empty_vae(stored: MappedStateDict) -> VAE | None:
    """Build ComfyUI's VAE object with its layers on the meta device, or None if it knows no such VAE.

    ComfyUI gets an ordinary state dict, of tensors that have the file's shapes and dtypes but no values.
    """

    def is_news(record: logging.LogRecord) -> bool:
        return "Missing VAE keys" not in record.getMessage()

    logging.root.addFilter(is_news)
    try:
        with torch.device("meta"):
            tensors = {key: torch.empty(x.shape, dtype=x.dtype) for key, x in stored.tensors.items()}
            tensors |= {key: torch.empty(shape) for key, (_, shape) in stored.ggml_types.items()}
            vae = comfy.sd.VAE(sd=tensors)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        return None
    finally:
        logging.root.removeFilter(is_news)
    return None if getattr(vae, "first_stage_model", vae) is None else vae


def fill_vae(vae: VAE, model: nn.Module, patcher: Patcher) -> None:
    """Give an empty VAE these layers, and the patcher that stands for them."""
    vae.first_stage_model, vae.patcher, vae.size = model, patcher, patcher.size
    vae.device = torch.device("cpu")  # Clips reach the workers from there, so need not visit a GPU.
    vae.memory_used_encode = vae.memory_used_decode = lambda *_: 1
