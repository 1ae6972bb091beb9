"""Load and sample with stock ComfyUI, with no server. The selftest and the benchmarks compare us with it."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

LORA_PREFIX = "diffusion_model."


def shapes_of(network: str, config: Mapping[str, Any]) -> dict[str, torch.Size]:
    """Return the shapes of the weights of a class under `comfy.ldm`."""
    import comfy.ops

    module, _, name = f"comfy.ldm.{network}".rpartition(".")
    kind = getattr(importlib.import_module(module), name)
    model = kind(**config, operations=comfy.ops.manual_cast, device="meta")
    return {name: x.shape for name, x in model.state_dict().items()}


def load_stock(path: Path, lora: dict[str, Tensor]) -> Any:
    import comfy.sd

    patcher = comfy.sd.load_diffusion_model(str(path))
    return comfy.sd.load_lora_for_models(patcher, None, lora, 1.0, 0.0)[0] if lora else patcher


@torch.inference_mode()
def sample_one_step(
    patcher: Any, noises: Sequence[Tensor], texts: Tensor, extras: Mapping[str, Any], cfg: float
) -> Tensor:
    """Return the values of the video, and then of any sound. `texts` has the positive and the negative."""
    import comfy.nested_tensor
    import comfy.sample

    def latent(parts: Sequence[Tensor]) -> Any:
        return comfy.nested_tensor.NestedTensor(parts) if len(parts) > 1 else parts[0]

    conditioning = ([[text, dict(extras)]] for text in texts)
    inputs = "euler", "simple", *conditioning, latent([torch.zeros_like(x) for x in noises])
    result = comfy.sample.sample(patcher, latent(noises), 1, cfg, *inputs, disable_pbar=True, seed=0)
    return torch.cat([x.flatten() for x in (result.unbind() if result.is_nested else [result])])


def unload_all() -> None:
    management.unload_all_models()
    management.soft_empty_cache()


def in_fp32(patcher: Any) -> Any:
    """Make a model compute in fp32, which also turns the fp8 matmul off, and return it."""
    patcher.set_model_compute_dtype(torch.float32)
    return patcher
