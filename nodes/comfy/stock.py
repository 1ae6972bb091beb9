"""Load and sample with stock ComfyUI, with no server. The tools and the benchmarks compare us with it."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

_CLIP_WIDTH = 1280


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


def wan_model(config: Mapping[str, Any], dtype: torch.dtype) -> nn.Module:
    """Build ComfyUI's Wan from a config of diffusers', with weights that are not initialized."""
    import comfy.ops
    from comfy.ldm.wan.model import WanModel

    heads = config["num_attention_heads"]
    return WanModel(
        model_type="i2v" if config["image_dim"] else "t2v",
        in_dim=config["in_channels"],
        out_dim=config["out_channels"],
        dim=heads * config["attention_head_dim"],
        num_heads=heads,
        **{key: config[key] for key in ("patch_size", "ffn_dim", "freq_dim", "text_dim", "num_layers")},
        operations=comfy.ops.disable_weight_init,
        dtype=dtype,
    )


def wan_blocks(model: Any) -> list[tuple[nn.Module, nn.Module]]:
    """Return each block with its cross-attention."""
    return [(block, block.cross_attn) for block in model.blocks]


def wan_keywords(image: Tensor | None) -> dict[str, Any]:
    """Return the keywords of a forward in a sampler's run. `image` has CLIP's features of each picture."""
    features = None if image is None else image.new_empty(1, len(image) * image.shape[1], _CLIP_WIDTH)
    return {"clip_fea": features, "transformer_options": {"uuids": [0]}}
