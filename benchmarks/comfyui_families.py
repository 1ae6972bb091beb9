"""LTX, MiniMax H3 and HunyuanVideo in ComfyUI. Run it as `python scripts/dev.py benchmark-families`.

It times small models on two one-thread workers against stock, in a real server. Then it predicts the gain of
the real models on GPUs, by replaying their traces against the planner's rates.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from racing import FLAGS, STEPS, race

from testbed.comfyui.families import GRAPHS
from testbed.comfyui.graphs import lora
from testbed.comfyui.server import Node, Server, install

SIZES = {"ltxv": (8, 24, 32), "ltx23": (8, 24, 32), "h3": (1024, 864, 22), "hunyuan": (512, 384, 29)}
"""About 6,000 tokens each, as Wan has in comfyui.py: LTX's latents, and the others' pixels."""
OPTIONS = {"ltxv": {"text_width": 32}, "ltx23": {"text_width": 384 + 192}}
PREDICTED = ["LTXV from an image", "LTX-2.3 from an image", "H3 from text", "HunyuanVideo 1.5 from an image"]
MACHINES = [("2x4090", "16"), ("2x4090", "16,4"), ("4x4090", "16")]


def sampled(name: str, loaders: object, seed: int) -> Node:
    options = {"size": SIZES[name], "steps": STEPS, "cfg": 1.0, "seed": seed, **OPTIONS.get(name, {})}
    return GRAPHS[name](name, change=lambda model: lora(model, name), **options)(loaders)


def measure(names: list[str], repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        base = install(Path(folder), "families")
        with Server(base, *FLAGS) as server, Server(base, *FLAGS) as other:
            for name in names:
                print(f"\n{name}", flush=True)
                race(partial(sampled, name), server, other, repeats)


def predict() -> None:
    """Both sides have their weights on the GPU, 8-bit matmuls and SageAttention."""
    import testbed.comfyui.in_process  # noqa: F401
    from testbed.comfyui.family_cost import RealCase
    from testbed.comfyui.split_cost import work_of
    from wan_sp.tools.planner.hardware import named_machine
    from wan_sp.tools.planner.simulator import Trace, play

    print("\nPredicted for a forward:", ", ".join(f"{cards} in x{slots}" for cards, slots in MACHINES))
    for form in PREDICTED:
        case = RealCase(form)
        traces = {ranks: Trace(work_of(case, 0, ranks)[0].steps, 0) for ranks in (1, 2, 4)}
        gains = []
        for machine in (named_machine(*each) for each in MACHINES):
            rates = [gpu.rates for gpu in machine.gpus]
            alone = play([traces[1]], rates[:1], machine.link).seconds
            gains.append(alone / play([traces[len(rates)]] * len(rates), rates, machine.link).seconds)
        print(f"  {form}, {alone:.2f} s on one:", ", ".join(f"{gain:.2f}x" for gain in gains), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="*", choices=SIZES, default=list(SIZES), help="those to time")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-prediction", action="store_true")
    args = parser.parse_args()
    if args.families:
        measure(args.families, args.repeats)
    if not args.no_prediction:
        predict()
