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
        from wan_sp.tools.measure import benchmark
        from wan_sp.tools.measure.case import Case
        from wan_sp.tools.measure.machine import describe_ranks
        from wan_sp.tools.measure.on_ranks import Bench
        from wan_sp.tools.measure.runner import take_turns

    check_not_launched("wan-sp benchmark")
    has_choice = args.sp_degree or args.devices or torch.cuda.is_available()
    devices = resolve_devices(args.sp_degree if has_choice else 2, args.devices)
    case = Case.of(
        args.model, devices[0], args.blocks, width=args.width, height=args.height, frames=args.frames
    )

    with closing(RemoteHandle(pool := Pool.shared(devices), nothing)):  # The workers last as long as it does.
        ranks = describe_ranks(pool)
        with closing(RemoteHandle(pool, Bench, pool.speeds("auto"))) as bench:
            workloads = benchmark.workloads(case, bench, ranks[0].is_staged)
            outcomes = [
                (work.name, outcome)
                for work in tqdm(workloads, desc="Timing", unit="kind of work", leave=False)
                for outcome in take_turns(work.variants, benchmark.REPEATS)
            ]
    say(benchmark.report(case, ranks, outcomes))  # At once, so that nothing the workers print lands in it.
    if any(each.is_wrong and each.variant.name.startswith(benchmark.OURS) for _, each in outcomes):
        raise WanSPError("A result of wan-sp's is not the stock one; please report this table as a bug.")
    if not any(each.has_run for _, each in outcomes):
        raise WanSPError("No variant could run; ask for a smaller video or fewer blocks.")
