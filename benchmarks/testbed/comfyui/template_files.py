"""Write a template's files with random weights: `python template_files.py FOLDER wan|h3|ltx`.

With a GPU they have their real sizes, and without one they are miniatures.
"""

import io
import json
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import comfy.cli_args
import family_models
import torch

comfy.cli_args.args.cpu = True

import sentencepiece  # noqa: E402
import vae_models  # noqa: E402 - it looks for a GPU
from comfy.ldm.wan import model  # noqa: E402
from comfy.text_encoders import t5  # noqa: E402
from random_tensors import FP8, LAYERS, in_fp8, in_int8, lora, random_weights  # noqa: E402

from testbed.comfyui.templates import LTX_LORA_RANK  # noqa: E402

IS_REAL = torch.cuda.is_available()
NAMES = {FP8: "F8_E4M3", torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}
NAMES |= {torch.uint8: "U8", torch.int8: "I8"}


def write(path, tensors, blocks="", count=1, **header):
    """Write a safetensors file in which `count` copies of the first of `blocks` stand for them all.

    The library would need each copy in memory.
    """
    tensors = {key: x.cpu().contiguous() for key, x in tensors.items()}
    first = re.compile(rf"^({blocks})\.0\.")
    tensors = {first.sub(rf"\1.{i}.", key): x for i in range(count) for key, x in tensors.items()}
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # It keeps each aligned.
    entries, end = {"__metadata__": {key: json.dumps(x) for key, x in header.items()}}, 0
    for key, x in tensors.items():
        entries[key] = {"dtype": NAMES[x.dtype], "shape": x.shape, "data_offsets": [end, end + x.nbytes]}
        end += x.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(x.flatten().view(torch.uint8).numpy() for x in tensors.values())


def cast(tensors, dtype=torch.bfloat16):
    return {key: x.to(dtype) for key, x in tensors.items()}


def calmed(tensors, last_layer):
    """A VAE whose frames are nearly flat. Strong noise would take H.264 far longer than a real video."""
    return tensors | {key: tensors[key] / 30 for key in (f"{last_layer}.weight", f"{last_layer}.bias")}


def lora_for(tensors, blocks, rank):
    matrices = {key: x for key, x in tensors.items() if key.startswith(blocks) and key.endswith("weight")}
    return cast(lora(matrices, whole=False, rank=rank))


def umt5():
    config = json.loads(Path(t5.__file__).with_name("umt5_config_xxl.json").read_text()) | {"num_layers": 1}
    tensors = cast(random_weights(t5.T5(config, torch.float16, **LAYERS)), torch.float16)
    tensors["encoder.block.0.layer.0.SelfAttention.q.weight"] /= 8  # T5 does not scale its scores.
    words, tokenizer = (
        [f"heron {i} takes off over a quick brown fox, lazy dogs" for i in range(99)],
        io.BytesIO(),
    )
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(words), model_writer=tokenizer, **options)
    vocabulary = torch.tensor(list(tokenizer.getvalue()), dtype=torch.uint8)
    return in_fp8(tensors, "encoder.block.") | {"spiece_model": vocabulary}


def wan(save):
    """Two 14B experts in scaled fp8 with a LoRA each, the text encoder, and the 2.1 VAE."""
    width, hidden, blocks = (5120, 13824, 40) if IS_REAL else (256, 512, 10)
    size = {"dim": width, "ffn_dim": hidden, "num_heads": width // 128}
    for name in ("high", "low"):
        tensors = cast(
            random_weights(model.WanModel(in_dim=36, num_layers=1, **size, **LAYERS)), torch.float16
        )
        save(f"diffusion_models/{name}", in_fp8(tensors, "blocks."), "blocks", blocks)
        save(f"loras/{name}", lora_for(tensors, "blocks.", 64), "diffusion_model.blocks", blocks)
    save("text_encoders/umt5", umt5() if IS_REAL else {}, "encoder.block", 24)
    save("vae/wan", cast(calmed(vae_models.wan(IS_REAL)[0], "decoder.head.2")))


def h3(save):
    """The pruned model and the VAE, both in int8."""
    path, config = (family_models.REAL if IS_REAL else family_models.TINY)["h3 pruned"]
    tensors = cast(random_weights(family_models.build(path, config | {"num_layers": 1}, **LAYERS)))
    blocks = {key: x for key, x in tensors.items() if key.startswith("blocks.")}
    tensors |= in_int8(blocks, 256 if IS_REAL else 16)
    save("diffusion_models/h3", tensors, "blocks", 50 if IS_REAL else 2)
    tensors, header = vae_models.h3(IS_REAL, is_int8=vae_models.HAS_NEWER_VAES)
    save("vae/h3", calmed(tensors, "decoder.proj_out"), **header)


def ltx(save):
    """LTX-2.3 in fp8 with its distillation LoRA, its VAE, and the upscaler of latents."""
    path, config = (family_models.REAL if IS_REAL else family_models.TINY)["ltx23"]
    tensors = cast(random_weights(family_models.build(path, config | {"num_layers": 1}, **LAYERS)))
    blocks, count = "transformer_blocks", config["num_layers"]
    save("diffusion_models/ltx", in_fp8(tensors, f"{blocks}."), blocks, count, config={"transformer": config})
    save(
        "loras/ltx",
        lora_for(tensors, f"{blocks}.", LTX_LORA_RANK if IS_REAL else 4),
        f"diffusion_model.{blocks}",
        count,
    )
    tensors, header = vae_models.ltx(IS_REAL)
    save("vae/ltx", cast(calmed(tensors, "decoder.conv_out.conv")), **header)
    upscaler, config = vae_models.ltx_upscaler(IS_REAL)
    save("latent_upscale_models/ltx", cast(random_weights(upscaler)), config=config)


def main(folder, template):
    torch.manual_seed(0)
    with ThreadPoolExecutor() as threads, torch.device("cuda" if IS_REAL else "cpu"):
        writes = []

        def save(name, *arguments, **header):
            writes.append(threads.submit(write, Path(folder, f"{name}.safetensors"), *arguments, **header))

        {"wan": wan, "h3": h3, "ltx": ltx}[template](save)
    for each in writes:
        each.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
