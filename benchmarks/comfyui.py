"""The nodes against stock ComfyUI, in real servers. Run it as `python scripts/dev.py benchmark-comfyui`."""

import testbed.comfyui.in_process  # noqa: F401 - it makes this checkout importable as `wan_sp`

# isort: split
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
from driver import STOCK, halved, hold_link, link_name, main, relaunched, report
from in_servers import prompted
from pss import growth_of

from testbed.comfyui.families import GRAPHS
from testbed.comfyui.graphs import Ours, Parallelized, Stock, latent, lora, sample, t2v
from testbed.comfyui.server import HERE, Node, Server, install
from wan_sp.tools.measure.runner import Sample, Variant, take_turns
from wan_sp.tools.measure.table import markdown

Graph = Callable[[Stock | Ours, int], Node]
"""Builds a graph from its loaders and a seed."""

STEPS = 4
FLAGS = ("--cache-lru", "20", "--use-pytorch-cross-attention")
"""Both models stay loaded between their turns, and stock gets its fastest attention on a CPU."""
FAMILIES = {
    "ltxv": {"size": (8, 24, 32), "text_width": 32},
    "ltx23": {"size": (8, 24, 32), "text_width": 384 + 192},
    "h3": {"size": (672, 640, 22)},
    "h3 small": {"size": (448, 416, 22)},
    "hunyuan": {"size": (512, 384, 29)},
}
"""The sizes of LTX's latents, and of the others' pixels: about 6,000 tokens, as Wan has.

H3 has 3,000, at which attention is the same share of its work as at 1344x768 on an RTX 4090. With 1,300
("h3 small") it is the same as at its template's 640x640.
"""


@contextmanager
def installed(*model_arguments: object) -> Iterator[Path]:
    """Yield a base folder for servers. The arguments are Wan's width, heads and layers, or "families"."""
    with tempfile.TemporaryDirectory() as folder:
        yield install(Path(folder), *map(str, model_arguments))


def race(title: str, graph: Graph, server: Server, other: Server, repeats: int) -> None:
    """Two stock servers at once share nothing but the machine, so they show what its two cores can give."""
    both = prompted(lambda turn: graph(Stock(), 100 + turn), server, other)
    variants = [
        Variant.of(STOCK, prompted(partial(graph, Stock()), server)),
        Variant.of("two workers", prompted(partial(graph, Parallelized(2)), server)),
        # Stock's next turn leaves a core for the other server's tidying up.
        Variant.of("two stock servers, for each prompt", halved(both)),
    ]
    report(f"{title}: a prompt of {STEPS} steps at guidance 1 with a LoRA", take_turns(variants, repeats))


@relaunched()
def speed(links: Sequence[int] = (0, 450), repeats: int = 7) -> None:
    """Sampling on two one-thread workers, on an open and a held link; Cancel; and loading the plugin."""

    def graph(loaders: Stock | Ours, seed: int) -> Node:
        return t2v(loaders, lora, latent_image=latent(8, 48, 64), steps=STEPS, cfg=1.0, seed=seed)

    with installed(384, 12, 2) as base:  # As in `small_model.py`, so that a held link is as slow for both.
        loading = subprocess.check_output(
            [sys.executable, HERE / "load_plugin.py", base / "custom_nodes/wan-sp"], cwd=base
        )
        print(f"\nLoading the plugin, not yet compiled: {json.loads(loading)['seconds']:.3f} s")
        with Server(base, *FLAGS) as server, Server(base, *FLAGS) as other:
            race(f"Wan, {link_name(links[0])}", graph, server, other, repeats)
            prompt = server.queue(Node("ProbeSave", value=graph(Parallelized(2), 1000), name="cut").prompt())
            time.sleep(0.5)
            start = time.perf_counter()
            server.post("/interrupt", {})
            event = server.wait(prompt)["status"]["messages"][-1][0]
            print(f"\nCancel in a forward: {time.perf_counter() - start:.2f} s to {event}")


def _sampled(name: str, loaders: Stock | Ours, seed: int) -> Node:
    """`name` is one of `FAMILIES`. H3's may end in " int8", for its file."""
    family, file = name.split()[0], name.replace(" small", "")
    options = {"steps": STEPS, "cfg": 1.0, "seed": seed, **FAMILIES[name.removesuffix(" int8")]}
    return GRAPHS[family](file, change=lambda model: lora(model, family), **options)(loaders)


def families(families: Sequence[str] = tuple(GRAPHS), repeats: int = 5) -> None:
    """Sampling with small models of LTX, MiniMax H3 and HunyuanVideo, on two one-thread workers."""
    with installed("families") as base, Server(base, *FLAGS) as server, Server(base, *FLAGS) as other:
        for name in families:
            race(name, partial(_sampled, name), server, other, repeats)


@relaunched()
def narrow_slot(
    families: Sequence[str] = ("h3 int8", "h3", "h3 small int8", "h3 small", "ltx23"),
    links: Sequence[int] = (40_000,),
    repeats: int = 5,
) -> None:
    """Sampling with the degree left open, on a link as slow for these models as an x4 slot is for the real.

    It is held so that the input exchange's bytes take the same multiple of stock's time as on two RTX 4090s.
    """
    from family_predictions import link_over_one_card

    with installed("families") as base:
        for name in families:
            graph, slowness = partial(_sampled, name), link_over_one_card(name.removesuffix(" int8"))
            hold_link(links[0])
            with mock.patch.dict(os.environ, WAN_SP_EXCHANGE="input"), Server(base, *FLAGS) as server:
                seconds = min(prompted(partial(graph, Stock()), server)(turn).seconds for turn in range(3))
                ours = prompted(partial(graph, Parallelized(2)), server)
                ours(0)
                before = psutil.net_io_counters().bytes_sent
                ours(1)
                sent = psutil.net_io_counters().bytes_sent - before
            hold_link(megabits := round(8 * sent / (slowness * seconds) / 1e6))
            with Server(base, *FLAGS) as server:
                routes = {STOCK: Stock(), "the degree left open": Parallelized(0, devices="cpu,cpu")}
                variants = [Variant.of(x, prompted(partial(graph, y), server)) for x, y in routes.items()]
                title = f"{name}, {link_name(megabits)}, which is busy for {slowness:.2f} of stock's time"
                report(title, take_turns(variants, repeats))
                print([line for line in server.log.splitlines() if "wan-sp:" in line][-1])


@relaunched()
def tiles(repeats: int = 3) -> None:
    """Tiled decodes on two one-thread workers, at a real height. LTX-2.5's VAE needs ComfyUI 0.33."""
    from testbed.comfyui import vae_models
    from wan_sp.nodes.host.settings import Settings
    from wan_sp.nodes.host.vae import parallelize

    cases = {"H3, 480 x 448 x 22": (partial(vae_models.h3, heads=8, num_layers=4), (24, 7, 30, 28), {})}
    if vae_models.HAS_NEWER_VAES:
        options = {"tile_x": 8, "tile_y": 8, "overlap": 1}
        cases["LTX-2.5, 704 x 480 x 9"] = vae_models.ltx25, (128, 2, 22, 15), options

    @torch.inference_mode()
    def work(decode: Callable[[], torch.Tensor], turn: int) -> Sample:
        start = time.perf_counter()
        return Sample(decode(), time.perf_counter() - start)

    for title, (file, shape, options) in cases.items():
        stock, latents = vae_models.load(file()), torch.randn(1, *shape)
        vaes = {STOCK: stock, "two workers": parallelize(stock, "auto", None, Settings(sp_degree=2))}
        decodes = {name: partial(vae.decode_tiled, latents, **options) for name, vae in vaes.items()}
        report(
            title, take_turns([Variant.of(name, partial(work, x)) for name, x in decodes.items()], repeats)
        )


def predict_families(parts: bool = False) -> None:
    """Predict the whole prompts of H3's, LTX's and HunyuanVideo's leading templates on RTX 4090s."""
    from family_predictions import print_tables

    print_tables(parts)


def memory() -> None:
    """How far the summed PSS of the server and its warm workers grows, in two prompts with a LoRA."""
    with installed(640, 5, 40) as base:  # A model of 1 GB, with as many layers as the 14B.
        size, rows = (base / "models/diffusion_models/t2v.safetensors").stat().st_size, []
        for placement in ("shard", "offload"):
            for name, route in (("our loader", Ours), ("the stock loader and our node", Parallelized)):
                loaders = route(2, weight_placement=placement)
                with Server(base) as server:
                    server.run(sample(loaders.model("tiny"), cfg=1.0))
                    with growth_of([server.process.pid, *server.workers]) as growth:
                        server.run(t2v(loaders, lora, cfg=1.0, steps=2))
                        loaded = len(growth) - 1
                        server.run(t2v(loaders, lora, cfg=1.0, steps=2, seed=8))
                rows.append([placement, name, *(f"{max(x) / size:.2f}x" for x in (growth, growth[loaded:]))])
    print(markdown([f"Growth, over a file of {size / 1e6:.0f} MB", "Route", "Peak", "Once loaded"], rows))


if __name__ == "__main__":
    main(speed, memory, families, narrow_slot, tiles, predict_families)
