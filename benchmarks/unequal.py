"""One forward on a rank and another at half its speed, against stock on the fast one alone.

Each rank is pinned to a core, and the second shares its core with a busy process. Needs Linux.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch.distributed as dist
from side_by_side import STOCK, is_rank, launch, median_rates, on_first_rank, take_turns
from transformer import FORWARD, build, forward, parallelized

import wan_sp
from wan_sp.tools.planner.measuring import measure_link, measure_rates
from wan_sp.tools.planner.predictor import Predictor


@contextlib.contextmanager
def pinned_and_second_slowed(rank: int) -> Iterator[None]:
    """The rival is a child, since the system shares a core among sessions before it does among processes."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    rival = subprocess.Popen([sys.executable, "-c", spin]) if rank else None
    try:
        yield
    finally:
        if rival:
            rival.kill()
            rival.wait()


def on_ranks(repeats: int) -> None:
    equal, (stock, inputs) = wan_sp.init_mesh(), build()
    with pinned_and_second_slowed(dist.get_rank()):
        measured = wan_sp.init_mesh(device_speeds="measure")
        meshes = {
            "equal shares": equal,
            "given as 1, 0.5": wan_sp.init_mesh(device_speeds=(1, 0.5)),
            f"measured as {', '.join(f'{x:g}' for x in measured.sp.speeds)}": measured,
        }
        works = {STOCK: on_first_rank(partial(forward, stock, inputs))}
        works |= {name: partial(forward, parallelized(stock, mesh), inputs) for name, mesh in meshes.items()}
        samples = []
        times = take_turns(works, repeats, lambda: samples.append(measure_rates(FORWARD, equal.device)))
        rates, link = equal.sp.all_gather_object(median_rates(samples)), measure_link(equal.sp)
    if equal.sp.is_leader:
        step = Predictor(FORWARD).step
        predicted = {name: step(rates, link, speeds=mesh.sp.speeds).seconds for name, mesh in meshes.items()}
        times.report("One rank at half speed", predicted | {STOCK: step(rates[:1], link).seconds})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    repeats = parser.parse_args().repeats
    if is_rank():
        on_ranks(repeats)
    else:
        launch("--repeats", str(repeats))
