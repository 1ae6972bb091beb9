"""Wan's VAE at its real width: its speed on two one-thread CPU ranks, and counts of what a CPU hides."""

import copy
import importlib.util
import itertools
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan
from diffusers.utils.logging import disable_progress_bar
from driver import STOCK, main, relaunched, report
from transformer import variant

import wan_sp
from testbed import vae_counts
from wan_sp.models.catalog import SIZES
from wan_sp.models.vae.layers import describe
from wan_sp.sp_backend.torch_internals import FakeTensorMode
from wan_sp.tools.measure.runner import take_turns
from wan_sp.tools.measure.table import markdown


@relaunched(on_two_ranks=True)
@torch.no_grad()
def speed(cases: Sequence[str] = ("decode", "condition"), repeats: int = 5) -> None:
    """A decode, and the encode of an image-to-video condition. DistVAE needs `pip install distvae==0.1.0`.

    The images are as high as 480p, on which the share of the overlap depends, and narrow enough for a CPU.
    """
    disable_progress_bar()
    mesh = wan_sp.init_mesh()
    torch.manual_seed(0)
    vaes = {STOCK: (stock := AutoencoderKLWan().eval())}
    latents, condition = torch.randn(1, 16, 4, 60, 4), torch.zeros(1, 3, 81, 480, 16)
    condition[:, :, 0].uniform_(-1, 1)
    if importlib.util.find_spec("distvae"):
        from distvae.vae.parallel import parallelize_decoder, parallelize_encoder

        vaes["DistVAE"] = copy.deepcopy(stock)
        parallelize_decoder(vaes["DistVAE"], dist.group.WORLD)
        parallelize_encoder(vaes["DistVAE"], dist.group.WORLD)
    for split in ("rows", "cache"):
        vaes[f"wan-sp, {split}"] = ours = copy.deepcopy(stock)
        wan_sp.parallelize_vae(ours, mesh, split)

    works = {
        "decode": ("Decode 4 x 60 x 4 latents", lambda vae: vae.decode(latents).sample),
        "condition": (
            "Encode a condition of 81 x 480 x 16",
            lambda vae: vae.encode(condition).latent_dist.mode(),
        ),
    }
    for title, work in (works[case] for case in cases):
        outcomes = take_turns(
            [variant(mesh, name, partial(work, vae)) for name, vae in vaes.items()], repeats
        )
        if mesh.is_leader:
            report(title, outcomes)


def counts(sizes: Sequence[str] = ("14B", "5B")) -> None:
    """At 832x480x81, as shares of stock diffusers' in fp32, traced on fake tensors.

    Traffic is the bytes that a lone rank reads and writes outside the convolutions. Arithmetic is that of
    the busiest rank, and is followed by its exchanges for each latent frame.
    """
    rows = []
    for size, encodes in itertools.product(sizes, (False, True)):
        with FakeTensorMode():
            vae = AutoencoderKLWan(**SIZES[size].vae)
            network = describe(vae, encodes)
            stock = vae_counts.of_stock(vae.encode if encodes else vae.decode, network)
            alone = [vae_counts.of_rank(network, has_triton=x) for x in (True, False)]
            busiest = [max(vae_counts.of_rank(network, rank, n) for rank in range(2)) for n in (2, 4)]
        rows.append(
            [
                f"{size} {network.name}",
                *(f"{x.traffic / stock.traffic:.2f}" for x in alone),
                *(f"{x.peak / stock.peak:.2f}" for x in alone),
                *(f"{x.flops / stock.flops:.3f} ({x.exchanges:.0f})" for x in busiest),
            ]
        )
    titles = ["Traffic", "Without Triton", "Peak memory", "Without Triton", "Arithmetic on 2 ranks", "On 4"]
    print(markdown(["VAE", *titles], rows))


if __name__ == "__main__":
    main(speed, counts)
