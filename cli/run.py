"""Run a script on several ranks, through torchrun."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from wan_sp.cli.arguments import Parser, add_rank_arguments
from wan_sp.sp_backend.errors import InputError


def main(words: Sequence[str]) -> int:
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from wan_sp.sp_backend.devices import resolve_devices
    from wan_sp.sp_backend.mesh import DEVICES_VARIABLE, loopback_variables

    parser = Parser(
        prog="wan-sp run",
        description=f"{__doc__} All of torchrun's flags pass through, those for several hosts too.",
        parents=[torchrun.get_args_parser()],
        add_help=False,
    )
    add_rank_arguments(parser)
    parser.set_defaults(nproc_per_node=None)
    args = parser.parse_args(words)
    if not (args.module or args.no_python or Path(args.training_script).exists()):
        raise InputError(f"The script {args.training_script!r} does not exist; check the path.")

    ranks = len(resolve_devices(_ranks_on_this_host(args), args.devices))
    args.nproc_per_node = str(ranks)
    if args.devices:
        os.environ[DEVICES_VARIABLE] = args.devices
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))
    if args.nnodes in ("1", "1:1") and not (args.rdzv_endpoint or args.master_port):
        args.standalone, args.local_addr = True, args.local_addr or "127.0.0.1"  # It finds a free port.
        for name, value in loopback_variables().items():
            os.environ.setdefault(name, value)

    if not (args.no_python or args.run_path):
        args.training_script_args[:0] = ["-m"] * args.module + [args.training_script]
        args.module, args.training_script = False, str(Path(__file__).with_name("rank.py"))

    try:
        torchrun.run(args)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        print(
            f"wan-sp: rank {rank} ended with status {failure.exitcode}; see its error above.", file=sys.stderr
        )
        return failure.exitcode if failure.exitcode > 0 else 1
    except SignalException as stopped:
        return 128 + stopped.sigval
    return 0


def _ranks_on_this_host(args: argparse.Namespace) -> int | None:
    from torch.distributed.run import determine_local_world_size, parse_min_max_nnodes

    try:
        fewest, hosts = parse_min_max_nnodes(args.nnodes)
        ranks = determine_local_world_size(args.nproc_per_node) if args.nproc_per_node else None
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"--nnodes or --nproc-per-node is not valid ({error}); give whole numbers."
        ) from error
    if args.sp_degree is None:
        return ranks
    if fewest != hosts or hosts < 1 or args.sp_degree != hosts * (ranks or args.sp_degree // hosts):
        raise InputError(
            f"--sp-degree {args.sp_degree} is the number of ranks on all hosts together, and does not fit "
            f"--nnodes {args.nnodes} with {ranks or 'equally many'} on each; change it, or leave it out."
        )
    return args.sp_degree // hosts
