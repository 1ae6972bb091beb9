"""The 2.1 VAE at its real width on two one-thread CPU ranks, against stock and DistVAE."""

import copy
import importlib.util
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLWan
from diffusers.utils.logging import disable_progress_bar
from driver import STOCK, main, relaunched, report
from transformer import variant

import wan_sp
from wan_sp.tools.measure.runner import take_turns


@relaunched(on_two_ranks=True)
@torch.no_grad()
def speed(cases: Sequence[str] = ("decode", "condition"), repeats: int = 5) -> None:
    """A decode, and the encode of an image-to-video condition. DistVAE needs `pip install distvae==0.1.0`.

    The images are tall and narrow: short enough to time on a CPU, with bands tall enough that no
    variant falls onto torch's slow kernel for thin inputs.
    """
    disable_progress_bar()
    mesh = wan_sp.init_mesh()
    torch.manual_seed(0)
    vaes = {STOCK: (stock := AutoencoderKLWan().eval())}
    latents, condition = torch.randn(1, 16, 4, 40, 4), torch.zeros(1, 3, 81, 320, 16)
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
        "decode": ("Decode 4 x 40 x 4 latents", lambda vae: vae.decode(latents).sample),
        "condition": (
            "Encode a condition of 81 x 320 x 16",
            lambda vae: vae.encode(condition).latent_dist.mode(),
        ),
    }
    for title, work in (works[case] for case in cases):
        outcomes = take_turns(
            [variant(mesh, name, partial(work, vae)) for name, vae in vaes.items()], repeats
        )
        if mesh.is_leader:
            report(title, outcomes)


if __name__ == "__main__":
    main(speed)
