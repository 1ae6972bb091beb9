"""Write tiny models as the files that people have. The names here are spelt apart from the product's."""

import json
import re

import gguf
import torch
from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor
from safetensors.torch import save_file

from wan_sp.tools.tiny_models import randn

FORMATS = ("fp32", "fp16", "bf16", "fp8", "scaled fp8", "comfy fp8", "int8", "gguf")
LOW_BIT_FORMATS = ("int8 convrot", "mxfp8", "nvfp4")
REAL_HEADS = {"num_attention_heads": 2, "attention_head_dim": 128, "num_layers": 3}
FP8 = torch.float8_e4m3fn

_TRANSFORMER = (
    ("condition_embedder.time_embedder.linear_1", "time_embedding.0"),
    ("condition_embedder.time_embedder.linear_2", "time_embedding.2"),
    ("condition_embedder.text_embedder.linear_1", "text_embedding.0"),
    ("condition_embedder.text_embedder.linear_2", "text_embedding.2"),
    ("condition_embedder.time_proj", "time_projection.1"),
    ("condition_embedder.image_embedder", "img_emb"),
    *(("img_emb.norm1", "img_emb.proj.0"), ("img_emb.ff.net.0.proj", "img_emb.proj.1")),
    *(("img_emb.ff.net.2", "img_emb.proj.3"), ("img_emb.norm2", "img_emb.proj.4"), ("pos_embed", "emb_pos")),
    *(("attn1", "self_attn"), ("attn2", "cross_attn"), ("to_out.0", "o"), ("to_", ""), ("norm2", "norm3")),
    *(("add_k_proj", "k_img"), ("add_v_proj", "v_img"), ("norm_added_k", "norm_k_img")),
    *(("net.0.proj", "0"), ("net.2", "2"), ("proj_out", "head.head")),
    *((".scale_shift_table", ".modulation"), ("scale_shift_table", "head.modulation")),
)
_VAE = (
    *(("norm1", "residual.0"), ("conv1", "residual.2"), ("norm2", "residual.3"), ("conv2", "residual.6")),
    *(("conv_shortcut", "shortcut"), ("conv_in", "conv1"), ("norm_out", "head.0"), ("conv_out", "head.2")),
    *(("mid_block.resnets.0", "middle.0"), ("mid_block.resnets.1", "middle.2")),
    *(("mid_block.attentions.0", "middle.1"), ("post_quant_conv", "conv2"), ("quant_conv", "conv1")),
)


def original(name, table=_TRANSFORMER):
    if name.startswith("vace_blocks"):
        name = name.replace("proj_in", "before_proj").replace("proj_out", "after_proj")
    for ours, theirs in table:
        name = name.replace(ours, theirs)
    return name


def original_vae(vae):
    blocks = vae.config.num_res_blocks

    def place(found):
        way, level, index = found[1], int(found[2]), int(found[3] or blocks + (found[1] == "up"))
        if vae.config.is_residual:
            return f"{way}samples.{level}.{way}samples.{index}"
        return f"upsamples.{level * (blocks + 2) + index}"

    layer = r"(up|down)_blocks\.(\d+)\.(?:resnets\.(\d+)|\1sampler(?:s\.0)?)"
    return {
        re.sub(layer, place, original(name, _VAE)).replace("down_blocks", "downsamples"): x
        for name, x in vae.state_dict().items()
    }


def write_transformer(path, model, form):
    """Afterwards `model` holds the file's weights, dequantized."""
    if form == "gguf":
        return _write_gguf(path, model)
    if form in LOW_BIT_FORMATS:
        return _write_low_bit(path, model, form)
    prefix = "model.diffusion_model." if form in ("fp16", "comfy fp8") else ""
    tensors, layers = {}, {}
    for name, x in model.state_dict().items():
        key = prefix + original(name)
        layer = key.removesuffix(".weight")
        if form in ("scaled fp8", "comfy fp8", "int8") and x.ndim == 2:
            scale = x.abs().max() / (127 if form == "int8" else 448)
            tensors[key] = (x / scale).round().to(torch.int8) if form == "int8" else (x / scale).to(FP8)
            x.copy_(tensors[key].float() * scale)
            if form == "scaled fp8":
                tensors |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.tensor(1.0)}
                tensors["scaled_fp8"] = torch.empty(0, dtype=FP8)
            elif form == "comfy fp8":
                note = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
                tensors |= {f"{layer}.weight_scale": scale, f"{layer}.comfy_quant": note}
                tensors[f"{layer}.input_scale"] = torch.tensor(0.05)
            else:
                tensors[f"{layer}.weight_scale"], layers[layer] = scale, {"format": "int8_tensorwise"}
        else:
            dtype = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": FP8}.get(form, torch.float32)
            tensors[key] = x.to(dtype, copy=True)
            x.copy_(tensors[key])
    save_file(tensors, path, {"_quantization_metadata": json.dumps({"layers": layers})} if layers else None)
    return path


def quantized(weight, form):
    """As ComfyUI holds it, and its note for the file."""
    from comfy_kitchen.tensor import QuantizedTensor

    if form != "int8 convrot":
        return QuantizedTensor.from_float(weight, f"TensorCore{form.upper()}Layout"), {"format": form}
    rotation = {"convrot": True, "convrot_groupsize": 16 if weight.shape[1] % 256 else 256}
    held = QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", per_channel=True, **rotation)
    return held, {"format": "int8_tensorwise", **rotation}


def _write_low_bit(path, model, form):
    tensors = {}
    for name, x in model.state_dict().items():
        key = original(name)
        if x.ndim == 2:
            held, note = quantized(x, form)
            tensors |= held.state_dict(key)
            tensors[key.replace("weight", "comfy_quant")] = torch.tensor(
                list(json.dumps(note).encode())
            ).byte()
            x.copy_(held.dequantize())
        else:
            tensors[key] = x
    save_file(tensors, path)
    return path


def rewrite_header(source, path, edit=lambda header: header, shift=0, tail=b""):
    """Copy a safetensors file with an edited header, its data `shift` bytes off alignment, and a `tail`."""
    raw = source.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = edit(json.loads(raw[8:start]))
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + shift)
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[start:] + tail)
    return path


def _write_gguf(path, model):
    writer = gguf.GGUFWriter(path, "wan")
    for name, x in model.state_dict().items():
        if x.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q4_0" if "attn2" in name else "Q8_0"]
            data = gguf.quants.quantize(x.numpy(), kind)
            x.copy_(dequantize_gguf_tensor(GGUFParameter(torch.from_numpy(data), quant_type=kind)))
            writer.add_tensor(original(name), data, raw_dtype=kind)
        else:
            writer.add_tensor(original(name), (x.squeeze(0) if x.ndim == 3 else x).numpy())
    return finish_gguf(writer, path)


def finish_gguf(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def distillation_lora(model, seed=0):
    """As the step-distillation files are: low rank on every linear layer, and differences for the rest.

    Returns its tensors, and what it adds to each parameter.
    """
    tensors, added = {}, {}
    for index, (name, x) in enumerate(model.state_dict().items(), 1000 * seed):
        layer, _, leaf = f"diffusion_model.{original(name)}".rpartition(".")
        if x.ndim == 2:
            down, up = randn(4, x.shape[1], seed=index) / 8, randn(len(x), 4, seed=-index) / 8
            tensors |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
            tensors[f"{layer}.alpha"], added[name] = torch.tensor(2.0), up @ down * 2 / 4
        else:
            role = {"weight": "diff", "bias": "diff_b", "modulation": "diff_m"}[leaf]
            tensors[f"{layer}.{role}"] = added[name] = randn(*x.shape, seed=index) / 20
    return tensors, added


def changed(model, *strengths_and_changes):
    """The oracle for LoRAs: the stock model with the changes added to its weights."""
    result = type(model).from_config(model.config).eval()
    state = {name: x.clone() for name, x in model.state_dict().items()}
    for strength, added in strengths_and_changes:
        for name, x in added.items():
            state[name] += strength * x
    result.load_state_dict(state)
    return result
