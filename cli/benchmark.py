"""Time wan-sp against stock diffusers and its context parallelism, at a real size. It needs no download."""

import argparse
from contextlib import closing

from wan_sp.cli.arguments import add_rank_arguments, whole_number
from wan_sp.cli.console import quiet_imports, say
from wan_sp.sp_backend.errors import WanSPError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, whole_number(1)
    add("--model", default="1.3B", metavar="SIZE", help="1.3B (the default), 5B, 14B or A14B")
    add("--blocks", type=positive, metavar="N", help="how many of its blocks are run (default: 4)")
    add_rank_arguments(parser)

    add = parser.add_argument_group(
        "the video (default: the model's own, or a tiny one on CPUs)"
    ).add_argument
    add("--height", type=positive, metavar="H")
    add("--width", type=positive, metavar="W")
    add("--frames", type=positive, metavar="F", help="one more than a multiple of 4")


def main(args: argparse.Namespace) -> None:
    with quiet_imports():
        import torch
        from tqdm import tqdm

        from wan_sp.sp_backend.devices import resolve_devices
        from wan_sp.sp_backend.mesh import check_not_launched
        from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
        from wan_sp.sp_backend.pool.worker import nothing
        from wan_sp.tools.measure import table
        from wan_sp.tools.measure.benchmark import workloads
        from wan_sp.tools.measure.case import Case
        from wan_sp.tools.measure.runner import run_benchmark

    check_not_launched("wan-sp benchmark")
    has_choice = args.sp_degree or args.devices or torch.cuda.is_available()
    devices = resolve_devices(args.sp_degree if has_choice else 2, args.devices)
    case = Case.of(
        args.model, devices[0], args.blocks, width=args.width, height=args.height, frames=args.frames
    )

    with closing(RemoteHandle(pool := Pool.shared(devices), nothing)):  # The workers last as long as it does.
        ranks = table.describe_ranks(pool)
        work = workloads(case, len(ranks), ranks[0].is_staged)
        outcomes = run_benchmark(pool, case, tqdm(work, desc="Timing", unit="kind of work", leave=False))
    # All at once, so that nothing which the workers print lands within it.
    say("\n".join([*table.heading(case, ranks), *map(table.row, outcomes)]))
    if any(each.is_wrong and each.variant.is_ours for each in outcomes):
        raise WanSPError("A result of wan-sp's is not the stock one; please report this table as a bug.")
    if all(each.failure for each in outcomes):
        raise WanSPError("No variant could run; ask for a smaller video or fewer blocks.")
