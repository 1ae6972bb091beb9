"""Write tiny models of ComfyUI's classes: `python make_models.py FOLDER [WIDTH HEADS LAYERS | families]`."""

import json
import sys
from pathlib import Path

import comfy.cli_args
import family_models
import gguf
import torch
from safetensors.torch import save_file

comfy.cli_args.args.cpu = True

import comfy.quant_ops  # noqa: E402 - it looks for a GPU as it is imported
from comfy.ldm.wan import model, model_animate, model_wandancer, uni3c, vae, vae2_2  # noqa: E402
from comfy_extras.nodes_model_patch import MultiTalkModelPatch  # noqa: E402
from random_tensors import FP8, LAYERS, in_fp8, in_int8, lora, low_bit, random_weights  # noqa: E402

FOLDER = Path(sys.argv[1])
torch.manual_seed(0)


def transformer(kind=model.WanModel, dim=96, num_heads=4, num_layers=3, **config):
    size = {"dim": dim, "ffn_dim": 4 * dim, "num_heads": num_heads, "num_layers": num_layers}
    return random_weights(kind(**size, **config, **LAYERS))


def attentive(tensors):
    """With stronger self-attention, for references that reach the video by nothing else."""
    louder = ("self_attn.norm_q", "self_attn.o")
    return {key: x * 3 if any(part in key for part in louder) else x for key, x in tensors.items()}


def save(folder, name, tensors, **header):
    (FOLDER / folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors, FOLDER / folder / f"{name}.safetensors", {k: json.dumps(x) for k, x in header.items()})


def save_model(name, tensors, **config):
    """Heads are 128 wide unless the header says otherwise."""
    save("diffusion_models", name, tensors, config={"transformer": {"num_heads": 4, **config}})


def save_fp8(name, tensors, is_older):
    prefix = "" if is_older else "model.diffusion_model."
    save_model(name, {prefix + key: x for key, x in in_fp8(tensors, "blocks.", is_older).items()})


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
    save_fp8("high", expert, is_older=True)
    save_fp8("low", transformer(in_dim=36), is_older=False)
    wide = transformer(dim=256, num_heads=2)
    save_gguf("q8", wide)
    whole = (FOLDER / "diffusion_models/t2v.safetensors").read_bytes()
    (FOLDER / "diffusion_models/cut short.safetensors").write_bytes(whole[: len(whole) // 2])

    for name, tensors in (("distilled", t2v), ("distilled high", expert), ("distilled low", expert)):
        save("loras", name, lora(tensors))
    deep = transformer(num_layers=6)
    save_model("deep", deep)
    for name, tensors in (("vace", controlled), ("deep", deep), ("q8", wide)):
        save("loras", f"distilled {name}", lora(tensors))
    style = lora(t2v, "lora_B", "lora_A", whole=False)
    save("loras", "style", style)
    layers = {f"diffusion_model.{key[:-7]}": x for key, x in t2v.items() if x.ndim == 2 and "blocks" in key}
    scales = {f"{layer}.dora_scale": 0.5 + torch.rand(len(x), 1) for layer, x in layers.items()}
    save("loras", "dora", style | scales)
    factors = {f"{layer}.lokr_w1": torch.randn(4, 4) / 6 for layer in layers}
    factors |= {
        f"{layer}.lokr_w2": torch.randn(len(x) // 4, x.shape[1] // 4) / 6 for layer, x in layers.items()
    }
    save("loras", "lokr", factors)
    save("loras", "other size", lora(transformer(dim=48)))
    save_model("a lora", style)

    in_time = {"temperal_downsample": [False, True, True]}
    older = random_weights(vae.WanVAE(dim=8, z_dim=16, **in_time))
    older["decoder.head.2.weight"] *= 2  # So that much of the image is clamped.
    save("vae", "wan_2.1_vae", older)
    save("vae", "wan2.2_vae", random_weights(vae2_2.WanVAE(dim=8, dec_dim=8, z_dim=48, **in_time)))
    save("vae", "a model", t2v)
    save_model("a vae", older)

    save_model("int8 convrot", in_int8(t2v))
    for form in ("mxfp8", "nvfp4"):
        save_model(form, low_bit(t2v, form))

    save_fp8("t2v fp8", t2v, is_older=False)
    save_model("other t2v", transformer())
    save_model("other eps", t2v, eps=0.1)
    save_model("flow rvs", t2v, model_type="flow_rvs")
    save_model("causal", t2v, causal_ar=True)
    parts = {"model.diffusion_model": transformer(), "vae": older}
    all_in_one = {f"{part}.{key}": x for part, tensors in parts.items() for key, x in tensors.items()}
    save("checkpoints", "all in one", all_in_one, config={"transformer": {"num_heads": 4}})


def variants():
    """The models with layers of their own, and the two that come as patches."""
    save_model("fun control 2.2", transformer(in_dim=52, in_dim_ref_conv=16))
    save_model("fun control 5b", transformer(in_dim=148, out_dim=48, in_dim_ref_conv=48))
    save_model("fun inpaint 5b", transformer(in_dim=100, out_dim=48))
    save_model("camera", transformer(model.CameraWanModel, in_dim=32))
    save_model("camera 2.2", transformer(model.CameraWanModel, model_type="camera_2.2", in_dim=36))
    save_model("s2v", transformer(model.WanModel_S2V))
    save_model("humo", transformer(model.HumoWanModel, in_dim=36))
    # It has one face adapter for each five blocks.
    save_model("animate", transformer(model_animate.AnimateWanModel, in_dim=36, num_layers=5))
    save_model("bernini", attentive(transformer()))
    save_model("scail", attentive(transformer(model.SCAILWanModel, in_dim=20)))
    scail = attentive(transformer(model.SCAIL2WanModel, in_dim=20))
    save_model("scail 2", scail)
    save_model("scail 2 int8", in_int8(scail))
    save_model("dancer", transformer(model_wandancer.WanDancerModel, in_dim=36))

    # InfiniteTalk's layers always have 40 heads.
    save_model("i2v for talk", transformer(model_type="i2v", in_dim=36, dim=160))
    talk = MultiTalkModelPatch(in_dim=160, intermediate_dim=8, out_dim=16, **LAYERS)
    save("model_patches", "infinite talk", random_weights(talk))
    widths = dict.fromkeys(("conv_out_dim", "time_embed_dim", "out_proj_dim"), 96)
    camera = uni3c.WanUni3CControlnet(**widths, dim=192, ffn_dim=64, num_layers=2, mid_channels=8, **LAYERS)
    save("model_patches", "uni3c", random_weights(camera))


def newer_formats():
    """Those of the formats below eight bits that this ComfyUI reads. They need a wider model."""
    wide = transformer(dim=256, num_layers=2)
    save("loras", "distilled wide", lora(wide))
    for form, options in (("convrot_w4a4", {}), ("asym_w4a8_int8", {}), ("w6a8_int8", {"bits": 6})):
        if form in comfy.quant_ops.QUANT_ALGOS:
            save_model(form, low_bit(wide, form, **options))


def families(models):
    """The other families. Only LTX's loader needs the header."""
    for name, (path, config) in models.items():
        tensors = random_weights(family_models.build(path, config, **LAYERS))
        header = {"config": {"transformer": config}} if "ltx" in name else {}
        save("diffusion_models", name, tensors, **header)
        if name in family_models.REAL:
            save("diffusion_models", f"{name} int8", in_int8(tensors), **header)
            matrices = {key: x for key, x in tensors.items() if key.endswith("weight")}
            save("loras", name, lora(matrices, whole=False))
        if "ltx" in name:
            prefixed = {f"model.diffusion_model.{key}": x for key, x in tensors.items()}
            save("checkpoints", f"{name} checkpoint", prefixed, **header)


if sys.argv[2:] == ["families"]:
    families(family_models.TIMED)
elif sys.argv[2:]:
    width, heads, layers = map(int, sys.argv[2:])
    save_model("t2v", weights := transformer(dim=width, num_heads=heads, num_layers=layers), num_heads=heads)
    save("loras", "distilled", lora(weights))
    save_model("tiny", transformer())
else:
    for_tests()
    variants()
    families(family_models.TINY)
    newer_formats()
