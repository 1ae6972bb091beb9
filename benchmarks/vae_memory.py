"""Peak activation memory of one rank, for the real VAEs at 720p, traced on fake tensors.

It counts the tensors that are alive, apart from the weights, the input and the output. It cannot
see a GPU's allocator or cuDNN's workspace. The rank is the first, which has the largest share
and keeps the caches between rounds.
"""

import argparse
import warnings

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan
from diffusers.utils.logging import disable_progress_bar
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import wan_sp
from wan_sp.models.catalog import SIZES
from wan_sp.sp_backend.units import GIB
from wan_sp.tools.planner.counting import PeakMemory

HEIGHT, WIDTH, FRAMES = 720, 1280, 81
VAES = {"2.1": SIZES["14B"].vae, "2.2": SIZES["5B"].vae}


@torch.no_grad()
def trace(version: str, encodes: bool, frames: int, split: str | None, degree: int) -> float:
    """In GiB. With no split, the stock VAE."""
    dist.init_process_group("fake", rank=0, world_size=degree, store=FakeStore())
    with FakeTensorMode():
        vae = AutoencoderKLWan(**VAES[version])
        if split:
            wan_sp.parallelize_vae(vae, wan_sp.init_mesh(devices="cpu"), split)
        spatial_stride = vae.spatial_compression_ratio
        video = torch.empty(1, 3, frames, HEIGHT, WIDTH)
        latents = torch.empty(
            1, vae.config.z_dim, (frames + 3) // 4, HEIGHT // spatial_stride, WIDTH // spatial_stride
        )
        with PeakMemory() as memory:
            output = vae.encode(video).latent_dist.parameters if encodes else vae.decode(latents).sample
    dist.destroy_process_group()
    return (memory.peak - output.numel() * output.itemsize) / GIB


def report(version: str, encodes: bool) -> None:
    stock = trace(version, encodes, FRAMES, None, 1)
    print(f"\nWan {version} {'encode' if encodes else 'decode'} in fp32: stock needs {stock:.2f} GiB\n")
    print("| Split | Ranks | GiB | x Ranks / stock | GiB at ten times the length |\n|---|---|---|---|---|")
    for split, degree in (("rows", 2), ("rows", 4), ("rows", 8), ("cache", 4), ("halo", 4)):
        short = trace(version, encodes, FRAMES, split, degree)
        long = f"{trace(version, encodes, 10 * FRAMES - 1, split, degree):.2f}" if degree == 4 else ""
        print(f"| {split} | {degree} | {short:.2f} | {short * degree / stock:.2f} | {long} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vaes", nargs="+", choices=VAES, default=list(VAES))
    args = parser.parse_args()
    disable_progress_bar()
    warnings.filterwarnings("ignore", "vae_split='halo' gains nothing")
    for version in args.vaes:
        for encodes in (False, True):
            report(version, encodes)
