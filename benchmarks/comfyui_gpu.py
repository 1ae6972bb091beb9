"""The nodes against stock ComfyUI on one GPU: a whole 14B in scaled fp8 with a LoRA, and the VAE.

Run it with a Python that has ComfyUI's requirements, and with COMFYUI_DIR and COMFYUI_GPU=1 set. It needs
48 GB on the GPU, and 16 on disk. Ranks take turns on the GPU, so at best they take as long as stock.
Without COMFYUI_GPU it rehearses on a miniature.
"""

import argparse
import itertools
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import testbed.comfyui.in_process  # noqa: F401

# isort: split
import comfy.ops
from comfy.ldm.wan.model import WanModel
from comfy.ldm.wan.vae import WanVAE

from testbed.comfyui.graphs import Ours, Stock, decode, latent, lora, sample
from testbed.comfyui.server import IS_ON_GPU, Node, Server, install
from wan_sp.tools.measure.files import lora_factors, quantized

WIDTH, HIDDEN, LAYERS, VAE_WIDTH = (5120, 13824, 40, 96) if IS_ON_GPU else (256, 512, 3, 8)
LATENT = (21, 60, 104) if IS_ON_GPU else (3, 6, 10)
STEPS, LORA_RANK = 4, 64
MARK = b'{"format": "float8_e4m3fn"}'


def random_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    def like(name: str, shape: torch.Size) -> torch.Tensor:
        x, is_weight = torch.randn(shape), name.endswith(("weight", "gamma"))
        return x / x[0].numel() ** 0.5 if name.endswith("weight") and x.ndim > 1 else x / 10 + is_weight

    return {name: like(name, x.shape).half() for name, x in module.state_dict().items()}


def write_models(folder: Path) -> None:
    """All the blocks have the same weights, which is quicker to make."""
    size = {"dim": WIDTH, "ffn_dim": HIDDEN, "num_heads": WIDTH // 128, "num_layers": 1}
    model = random_weights(WanModel(**size, operations=comfy.ops.manual_cast, device="meta"))
    linears = {name: x for name, x in model.items() if name.startswith("blocks.") and x.ndim == 2}
    factors = lora_factors({f"diffusion_model.{name}": x for name, x in linears.items()}, LORA_RANK)
    for name, x in linears.items():
        model[name], model[f"{name}_scale"] = quantized(x, x.device)
        model[name.replace("weight", "comfy_quant")] = torch.tensor(list(MARK), dtype=torch.uint8)
    for tensors, path in ((model, "diffusion_models/whole"), (factors, "loras/whole")):
        names = {
            name.replace("blocks.0.", f"blocks.{i}."): x for i in range(LAYERS) for name, x in tensors.items()
        }
        save_file({name: x.clone() for name, x in names.items()}, folder / f"{path}.safetensors")
    (folder / "vae").mkdir()
    vae = WanVAE(dim=VAE_WIDTH, z_dim=16, temperal_downsample=[False, True, True])
    save_file(random_weights(vae), folder / "vae/wan_2.1_vae.safetensors")


def sampled(loaders: Any, seed: int) -> Node:
    model = lora(loaders.model("whole"), "whole")
    return sample(model, latent_image=latent(*LATENT), steps=STEPS, cfg=1.0, seed=seed)


def decoded(loaders: Any, seed: int) -> Node:
    """The first frame, since saving all of them would take longer than the decode."""
    samples = Node("LatentMultiply", samples=latent(*LATENT), multiplier=1 + seed / 100)
    return Node("ImageFromBatch", image=decode(loaders.vae(), samples), batch_index=0, length=1)


def compare(
    server: Server, graph: Callable[[Any, int], Node], variants: dict[str, Any], repeats: int
) -> None:
    print("| | First prompt, s | Later ones, s | Over stock's | From stock | Peak GiB |\n" + "|---" * 6 + "|")
    stock: tuple[float, torch.Tensor] | None = None
    for name, loaders in variants.items():
        stamps, logged = [time.perf_counter()], len(server.log)
        for seed in range(1 + repeats):
            result = server.run(graph(loaders, seed))
            stamps.append(time.perf_counter())
        first, *later = (end - start for start, end in itertools.pairwise(stamps))
        seconds = statistics.median(later)
        stock = stock or (seconds, result)
        error = (result - stock[1]).norm() / stock[1].norm()
        peak = max(re.findall(r"peak ([\d.]+) GiB", server.log[logged:]), key=float, default="")
        print(f"| {name} | {first:.1f} | {seconds:.2f} | {seconds / stock[0]:.2f} | {error:.1e} | {peak} |")


def main(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_models((base := install(Path(folder), "96", "4", "1")) / "models")
        with Server(base, is_exact=False) as server:
            variants = {"Stock": Stock()} | {
                f"{ranks} rank(s), {placement}": Ours(ranks, weight_placement=placement)
                for ranks, placement in ((1, "replicate"), (1, "offload"), (2, "replicate"), (2, "shard"))
            }
            print(f"\nSampling, {STEPS} steps\n")
            compare(server, sampled, variants, repeats)
            print("\nDecoding\n")
            compare(server, decoded, {"Stock": Stock(), "2 ranks": Ours(2), "1 rank": Ours(1)}, repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    main(parser.parse_args().repeats)
