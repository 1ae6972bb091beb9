"""Write tiny models from ComfyUI's own classes: `python make_models.py FOLDER [WIDTH LAYERS]`."""

import json
import sys
from pathlib import Path

import comfy.cli_args
import gguf
import torch
from safetensors.torch import save_file

comfy.cli_args.args.cpu = True

import comfy.ops  # noqa: E402 - it looks for a GPU as it is imported
import comfy.quant_ops  # noqa: E402
from comfy.ldm.wan import model, vae, vae2_2  # noqa: E402

FOLDER = Path(sys.argv[1])
FP8 = torch.float8_e4m3fn
VARIANTS = {  # The tensor by which ComfyUI tells each.
    "Animate": "face_adapter.fuser_blocks.0.k_norm.weight",
    "S2V": "casual_audio_encoder.encoder.final_linear.weight",
    "HuMo": "audio_proj.audio_proj_glob_1.layer.bias",
    "Fun Camera": "control_adapter.conv.weight",
    "SCAIL": "patch_embedding_pose.weight",
    "WanDancer": "patch_embedding_global.weight",
    "Fun Control": "ref_conv.weight",
}
torch.manual_seed(0)


def random_weights(module):
    def like(name, x):
        if name.endswith("gamma") or (x.ndim == 1 and name.endswith("weight")):
            return 1 + torch.randn(x.shape) / 10
        return torch.randn(x.shape) / (x[0].numel() ** 0.5 if name.endswith("weight") else 10)

    return {name: like(name, x) for name, x in module.state_dict().items()}


def transformer(kind=model.WanModel, dim=96, num_heads=4, num_layers=3, **config):
    size = {"dim": dim, "ffn_dim": 4 * dim, "num_heads": num_heads, "num_layers": num_layers}
    return random_weights(kind(**size, **config, operations=comfy.ops.manual_cast, device="meta"))


def save(folder, name, tensors, **header):
    (FOLDER / folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors, FOLDER / folder / f"{name}.safetensors", {k: json.dumps(x) for k, x in header.items()})


def save_model(name, tensors, **config):
    """Heads are 128 wide unless the header says otherwise."""
    save("diffusion_models", name, tensors, config={"transformer": {"num_heads": 4, **config}})


def save_fp8(name, tensors, is_older):
    stored, dequantized = dict(tensors), dict(tensors)
    for key, x in tensors.items():
        if x.ndim == 2 and key.startswith("blocks."):
            layer, scale = key.removesuffix(".weight"), x.abs().max() / 448
            stored[key] = (x / scale).to(FP8)
            dequantized[key] = stored[key].float() * scale
            if is_older:
                stored |= {f"{layer}.scale_weight": scale, "scaled_fp8": torch.empty(0, dtype=FP8)}
            else:
                note = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
                stored |= {f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": note}
    prefix = "" if is_older else "model.diffusion_model."
    save_model(name, {prefix + key: x for key, x in stored.items()})
    save_model(f"{name} dequantized", dequantized)


def save_low_bit(name, tensors, form, **rotation):
    """By ComfyUI's own quantizer. Its loader is told to dequantize, as it does unasked on older GPUs.

    It multiplies int8 in int8 even so, so there the oracle is a second file, which ComfyUI has dequantized.
    """
    stored, dequantized = dict(tensors), dict(tensors)
    layout = comfy.quant_ops.QUANT_ALGOS[form]["comfy_tensor_layout"]
    note = json.dumps({"format": form, "full_precision_matrix_mult": True, **rotation}).encode()
    for key, x in tensors.items():
        if x.ndim == 2 and key.startswith("blocks."):
            layer, options = (
                key.removesuffix(".weight"),
                {**rotation, "per_channel": True} if rotation else {},
            )
            quantized = comfy.quant_ops.QuantizedTensor.from_float(x, layout, **options)
            stored |= quantized.state_dict(key)
            dequantized[key] = quantized.dequantize().contiguous()
            stored[f"{layer}.comfy_quant"] = torch.tensor(list(note), dtype=torch.uint8)
            if form == "mxfp8":
                stored[f"{key}_scale"] = stored[f"{key}_scale"].view(torch.uint8)
            if form == "nvfp4" and ".ffn." in key:
                stored[f"{layer}.pre_quant_scale"] = 0.5 + torch.rand(x.shape[1])
    save_model(name, stored)
    if form == "int8_tensorwise":
        save_model(f"{name} dequantized", dequantized)


def save_gguf(name, tensors):
    writer, kind = (
        gguf.GGUFWriter(FOLDER / "diffusion_models" / f"{name}.gguf", "wan"),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for key, x in tensors.items():
        if x.ndim == 2:
            data = gguf.quants.quantize(x.numpy(), kind)
            x.copy_(torch.from_numpy(gguf.quants.dequantize(data, kind)).half())
            writer.add_tensor(key, data, raw_dtype=kind)
        else:
            writer.add_tensor(key, x.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save("diffusion_models", f"{name} dequantized", tensors)


def lora(tensors, up="lora_up", down="lora_down", whole=True):
    """`whole`: as the step-distillation files are, with alphas, and differences for the other weights."""
    result = {}
    for key, x in tensors.items():
        layer, _, leaf = f"diffusion_model.{key}".rpartition(".")
        if x.ndim == 2:
            result[f"{layer}.{up}.weight"] = torch.randn(len(x), 4) / 8
            result[f"{layer}.{down}.weight"] = torch.randn(4, x.shape[1]) / x.shape[1] ** 0.5
            result |= {f"{layer}.alpha": torch.tensor(2.0)} if whole else {}
        elif whole:
            role = {"weight": "diff", "bias": "diff_b"}.get(leaf, f"{leaf}.diff")
            result[f"{layer}.{role}"] = torch.randn(x.shape) / 40
    return result


def for_tests():
    t2v, expert = transformer(), transformer(in_dim=36)
    save_model("t2v", t2v)
    save_model("plain fp8", {key: x.to(FP8) for key, x in t2v.items()})
    save_model("i2v", transformer(model_type="i2v", in_dim=36))
    save_model("flf2v", transformer(model_type="i2v", in_dim=36, flf_pos_embed_token_number=514))
    save_model("5b", transformer(in_dim=48, out_dim=48))
    save_model("fun control", transformer(model_type="i2v", in_dim=48))
    vace = {"kind": model.VaceWanModel, "num_layers": 4, "vace_layers": 2, "vace_in_dim": 96}
    controlled = transformer(**vace)
    save_model("vace", controlled)
    save_fp8("vace fp8", transformer(**vace), is_older=False)
    save_gguf("vace q8", transformer(**vace, dim=256, num_heads=2))
    save_model("vace, said to be plain", controlled, model_type="t2v")
    save_model("vace, said to be short", controlled, vace_layers=1)
    save_model("i2v, said to be t2v", transformer(model_type="i2v", in_dim=36), model_type="t2v")
    for name, key in VARIANTS.items():
        save_model(name, {**t2v, key: torch.ones(96, 16)})
    save_model("flow rvs", t2v, model_type="flow_rvs")
    save_model("causal", t2v, causal_ar=True)
    save_model("other eps", t2v, eps=0.1)
    save_fp8("high", expert, is_older=True)
    save_fp8("low", transformer(in_dim=36), is_older=False)
    save_gguf("q8", transformer(dim=256, num_heads=2))
    whole = (FOLDER / "diffusion_models/t2v.safetensors").read_bytes()
    (FOLDER / "diffusion_models/cut short.safetensors").write_bytes(whole[: len(whole) // 2])

    for name, tensors in (("distilled", t2v), ("distilled high", expert), ("distilled low", expert)):
        save("loras", name, lora(tensors))
    deep = transformer(num_layers=6)
    save_model("deep", deep)
    for name, tensors in (("vace", controlled), ("deep", deep)):
        save("loras", f"distilled {name}", lora(tensors))
    style = lora(t2v, "lora_B", "lora_A", whole=False)
    save("loras", "style", style)
    save("loras", "dora", {**style, "diffusion_model.blocks.0.self_attn.q.dora_scale": torch.ones(96, 1)})
    save("loras", "other size", lora(transformer(dim=48)))
    factors = {"lokr_w1": torch.ones(2, 2), "lokr_w2": torch.ones(48, 48)}
    save("loras", "lokr", {f"diffusion_model.blocks.0.self_attn.q.{key}": x for key, x in factors.items()})
    save_model("a lora", style)

    in_time = {"temperal_downsample": [False, True, True]}
    older = random_weights(vae.WanVAE(dim=8, z_dim=16, **in_time))
    older["decoder.head.2.weight"] *= 2  # So that much of the image is clamped.
    save("vae", "wan_2.1_vae", older)
    save("vae", "wan2.2_vae", random_weights(vae2_2.WanVAE(dim=8, dec_dim=8, z_dim=48, **in_time)))
    save("vae", "a model", t2v)
    save_model("a vae", older)

    save_low_bit("int8 convrot", t2v, "int8_tensorwise", convrot=True, convrot_groupsize=16)
    for form in ("mxfp8", "nvfp4"):
        save_low_bit(form, t2v, form)


if sys.argv[2:]:
    width, layers = map(int, sys.argv[2:])
    save("diffusion_models", "t2v", transformer(dim=width, num_heads=width // 128, num_layers=layers))
else:
    for_tests()
