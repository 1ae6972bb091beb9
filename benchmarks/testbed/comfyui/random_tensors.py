"""Random weights for ComfyUI's modules, and LoRAs for them, as its files store them."""

import json
import re

import comfy.ops
import comfy.quant_ops
import torch

FP8 = torch.float8_e4m3fn
LAYERS = {"operations": comfy.ops.manual_cast, "device": "meta"}


def random_weights(module):
    def like(name, x):
        if name.endswith(".kernel"):  # Animate's blur.
            return torch.full(x.shape, 1 / x.numel())
        if name.startswith("motion_encoder") and name.endswith("weight"):  # These layers scale their own.
            return torch.randn(x.shape)
        if name == "casual_audio_encoder.weights":  # It is divided by its sum.
            return 1 + torch.randn(x.shape) / 10
        if name.endswith("gamma") or (x.ndim == 1 and name.endswith("weight")):
            return 1 + torch.randn(x.shape) / 10
        return torch.randn(x.shape) / (x[0].numel() ** 0.5 if name.endswith("weight") else 10)

    return {name: like(name, x) for name, x in module.state_dict().items()}


def in_fp8(tensors, prefix, is_older=False):
    """With the matrices under `prefix` in scaled fp8, in either of the two ways that files mark it."""
    stored = dict(tensors)
    for key, x in tensors.items():
        if x.ndim == 2 and key.startswith(prefix) and key.endswith(".weight") and "relative" not in key:
            layer, scale = key.removesuffix(".weight"), x.abs().max().float() / 448
            stored[key] = (x / scale).to(FP8)
            if is_older:
                stored |= {f"{layer}.scale_weight": scale, "scaled_fp8": torch.empty(0, dtype=FP8)}
            else:
                note = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
                stored |= {f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": note}
    return stored


def low_bit(tensors, form, **options):
    """By ComfyUI's own quantizer. Its loader is told to dequantize, as it does unasked on older GPUs.

    It multiplies int8 in int8 even so.
    """
    stored = dict(tensors)
    layout = comfy.quant_ops.QUANT_ALGOS[form]["comfy_tensor_layout"]
    note = json.dumps({"format": form, "full_precision_matrix_mult": True, **options}).encode()
    for key, x in tensors.items():
        if x.ndim == 2 and re.search(r"blocks\.(?!.*adaln_proj).*weight$", key):
            layer, by_row = key.removesuffix(".weight"), {"per_channel": True} if "convrot" in options else {}
            quantized = comfy.quant_ops.QuantizedTensor.from_float(x, layout, **options, **by_row)
            stored |= quantized.state_dict(key)
            stored[f"{layer}.comfy_quant"] = torch.tensor(list(note), dtype=torch.uint8)
            if form == "mxfp8":
                stored[f"{key}_scale"] = stored[f"{key}_scale"].view(torch.uint8)
            if form == "nvfp4" and ".ffn." in key:
                stored[f"{layer}.pre_quant_scale"] = 0.5 + torch.rand(x.shape[1])
    return stored


def in_int8(tensors, group=16):
    return low_bit(tensors, "int8_tensorwise", convrot=True, convrot_groupsize=group)


def lora(tensors, up="lora_up", down="lora_down", whole=True, rank=4):
    """`whole`: as the step-distillation files are, with alphas, and differences for the other weights."""
    result = {}
    for key, x in tensors.items():
        layer, _, leaf = f"diffusion_model.{key}".rpartition(".")
        if x.ndim == 2:
            result[f"{layer}.{up}.weight"] = torch.randn(len(x), rank) / (2 * rank)
            result[f"{layer}.{down}.weight"] = torch.randn(rank, x.shape[1]) / x.shape[1] ** 0.5
            result |= {f"{layer}.alpha": torch.tensor(2.0)} if whole else {}
        elif whole:
            role = {"weight": "diff", "bias": "diff_b"}.get(leaf, f"{leaf}.diff")
            result[f"{layer}.{role}"] = torch.randn(x.shape) / 40
    return result
