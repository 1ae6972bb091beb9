"""The main job from end to end, on a model of real size, against stock diffusers.

It writes the 1.3B architecture with random weights as a scaled-fp8 single file, and two LoRAs. `wan-sp
generate` makes an mp4 from those on two CPU ranks. Stock then makes the same video from the dequantized
weights with the LoRAs merged. It needs 16 GB of memory.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from safetensors.torch import save_file

import wan_sp
from testbed import files
from wan_sp.media.video_write import write_video
from wan_sp.models.catalog import SIZES
from wan_sp.tools import tiny_models

PROMPT, SEED, STRENGTHS = "a heron takes off", 7, (0.25, 0.1)
VIDEO = {"width": 144, "height": 80, "frames": 9, "steps": 2}


def generate(pipe: WanPipeline) -> np.ndarray:
    size = {"width": VIDEO["width"], "height": VIDEO["height"], "num_frames": VIDEO["frames"]}
    options = {"num_inference_steps": VIDEO["steps"], "generator": torch.Generator().manual_seed(SEED)}
    return pipe(PROMPT, "", **size, **options).frames[0]


def read(path: Path) -> np.ndarray:
    with av.open(str(path)) as container:
        return np.stack([x.to_ndarray(format="rgb24") for x in container.decode(video=0)]).astype(float)


@torch.no_grad()
def main(folder: Path) -> None:
    torch.manual_seed(0)
    tiny_models.TEXT_WIDTH = 4096
    parts = {"vae": AutoencoderKLWan().eval(), **tiny_models.text_components()}
    WanPipeline(**parts, transformer=tiny_models.transformer(attention_head_dim=128)).save_pretrained(
        folder / "model"
    )
    model = WanTransformer3DModel(**SIZES["1.3B"].config).eval()
    file = files.write_transformer(folder / "wan.safetensors", model, "scaled fp8")
    print(f"{sum(x.numel() for x in model.parameters()):,} weights in {file.stat().st_size / 1e9:.2f} GB")
    stock = WanPipeline(**parts, transformer=model)
    without_loras = generate(stock)
    loras = {folder / f"lora {seed}.safetensors": strength for seed, strength in enumerate(STRENGTHS)}
    for seed, (path, strength) in enumerate(loras.items()):
        tensors, added = files.distillation_lora(model, seed)
        save_file(tensors, path)
        for name, x in model.named_parameters():
            x += strength * added.pop(name)
    expected = generate(stock)
    del stock, model

    flags = [f"--{name}={x}" for name, x in VIDEO.items()] + [f"--lora={x}:{y}" for x, y in loras.items()]
    flags += [f"--model={folder / 'model'}", f"--transformer={file}", f"--prompt={PROMPT}", f"--seed={SEED}"]
    flags += ["--sp-degree=2", "--devices=cpu", "--cfg-parallel=off", f"--output={folder / 'ours.mp4'}"]
    subprocess.run([sys.executable, "-m", "wan_sp", "generate", *flags], check=True)
    for name, frames in (("stock", expected), ("without LoRAs", without_loras)):
        write_video(folder / f"{name}.mp4", (frames * 255).round().astype(np.uint8), 16)
        difference = np.abs(read(folder / "ours.mp4") - read(folder / f"{name}.mp4"))
        mean, most = difference.mean(), difference.max()
        print(f"Our mp4 against {name}, in levels of 255: {mean:.3f} on average, {most:.0f} at most")

    options = {"transformer": file, "sp_degree": 2, "devices": "cpu", "cfg_parallel": False}
    with wan_sp.WanSPPipeline.from_pretrained(folder / "model", **options) as pipe:
        for path in loras:
            pipe.set_adapters([])  # Or loading would warn that it turns the last one off.
            pipe.load_lora_weights(path, adapter_name=path.stem)
        pipe.set_adapters([path.stem for path in loras], list(STRENGTHS))
        most = np.abs(generate(pipe) - expected).max()
        print(f"The frames before they are coded, from 0 to 1: {most:.1e} at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
