"""The bytes that a transformer block reads and writes, summed over two ranks. A CPU's timing hides them.

Each operator counts as its inputs plus its outputs. One that is a single kernel on a GPU and several on a
CPU counts once: attention, RMSNorm, and comfy-kitchen's. The unit, U, is one whole 16-bit activation. The
block has the 14B model's proportions at 832x480x81.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.ranks import Ranks
from testbed import traffic
from wan_sp.sp_backend.devices import CPU


def main(by_operator: bool) -> None:
    def row(name: str, *counts: dict[str, float]) -> None:
        print(f"| {name} | {' | '.join(f'{sum(each.values()):.0f}' for each in counts)} |", flush=True)
        if by_operator:
            print("   ", ", ".join(f"{name} {size:.1f}" for name, size in counts[-1].items() if size > 0.05))

    one, two = Ranks([CPU]), Ranks([CPU] * 2)
    with tempfile.TemporaryDirectory() as folder, closing(one.pool), closing(two.pool):
        print("| Block | One rank | Two ranks |\n|---|---|---|")
        row("stock diffusers, bf16", traffic.of_stock())
        for name, case in traffic.CASES.items():
            row(name, *(traffic.of_forward(ranks, Path(folder), case) for ranks in (one, two)))
        row("the backward in bf16", *(traffic.of_backward(ranks) for ranks in (one, two)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--by-operator", action="store_true")
    main(parser.parse_args().by_operator)
