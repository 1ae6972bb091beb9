"""One forward on two ranks, against stock and diffusers' context parallelism, on an open and a held link.

The held link stands in for PCIe, and needs Linux with `unshare` and `tc`.
"""

import argparse
import copy
from unittest import mock

import torch
from diffusers import ContextParallelConfig, WanTransformer3DModel
from side_by_side import is_rank, launch, race

import wan_sp

CONFIG = {"num_attention_heads": 12, "attention_head_dim": 32, "ffn_dim": 1536, "num_layers": 2}
LATENTS = (1, 16, 8, 48, 64)


def on_ranks(megabits: int, repeats: int) -> None:
    mesh = wan_sp.init_mesh()
    torch.manual_seed(0)
    stock = WanTransformer3DModel(**CONFIG).eval()
    inputs = (torch.randn(LATENTS), torch.tensor([500]), torch.randn(1, 512, stock.config.text_dim))

    ours, theirs = copy.deepcopy(stock), copy.deepcopy(stock)
    wan_sp.parallelize_transformer(ours, mesh)
    with mock.patch("torch.accelerator.device_count", return_value=1):  # It assumes an accelerator.
        theirs.enable_parallelism(config=ContextParallelConfig(ulysses_degree=2))

    race(
        f"Transformer, link held to {megabits} Mbit/s" if megabits else "Transformer, open link",
        lambda: stock(*inputs, return_dict=False)[0],
        {
            "diffusers context parallel": lambda: theirs(*inputs, return_dict=False)[0],
            "wan-sp": lambda: ours(*inputs, return_dict=False)[0],
        },
        repeats,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", type=int, nargs="+", default=[0, 450], help="Mbit/s; 0 is the open link")
    parser.add_argument("--repeats", type=int, default=11)
    args = parser.parse_args()
    for link in args.links:
        if is_rank():
            on_ranks(link, args.repeats)
        else:
            launch("--links", str(link), "--repeats", str(args.repeats), megabits=link)
