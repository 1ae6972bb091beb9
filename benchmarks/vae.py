"""The 2.1 VAE at its real width on two ranks, against stock and DistVAE (`pip install distvae==0.1.0`).

The images are tall and narrow: short enough to time on a CPU, with bands tall enough that no
variant falls onto torch's slow kernel for thin inputs.
"""

import argparse
import copy

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan
from diffusers.utils.logging import disable_progress_bar
from distvae.vae.parallel import parallelize_decoder, parallelize_encoder
from side_by_side import is_rank, launch, race

import wan_sp


def on_ranks(cases: list[str], repeats: int) -> None:
    disable_progress_bar()
    mesh = wan_sp.init_mesh()
    torch.manual_seed(0)
    stock = AutoencoderKLWan().eval()
    latents = torch.randn(1, 16, 4, 40, 4)
    condition = torch.zeros(1, 3, 81, 320, 16)
    condition[:, :, 0].uniform_(-1, 1)

    vaes = {name: copy.deepcopy(stock) for name in ("DistVAE", "wan-sp, rows", "wan-sp, cache")}
    parallelize_decoder(vaes["DistVAE"], dist.group.WORLD)
    parallelize_encoder(vaes["DistVAE"], dist.group.WORLD)
    for split in ("rows", "cache"):
        wan_sp.parallelize_vae(vaes[f"wan-sp, {split}"], mesh, split)

    works = {
        "decode": ("Decode 4 x 40 x 4 latents", lambda vae: lambda: vae.decode(latents).sample),
        "condition": (
            "Encode an image-to-video condition of 81 x 320 x 16",
            lambda vae: lambda: vae.encode(condition).latent_dist.mode(),
        ),
    }
    for title, work in (works[case] for case in cases):
        race(title, work(stock), {name: work(vae) for name, vae in vaes.items()}, repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cases = ["decode", "condition"]
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if is_rank():
        on_ranks(args.cases, args.repeats)
    else:
        launch("--cases", *args.cases, "--repeats", str(args.repeats))
