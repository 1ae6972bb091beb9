"""Run a script on several ranks, through torchrun."""

import argparse
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from wan_sp.cli.arguments import Parser, add_rank_arguments
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.scratch import Scratch
from wan_sp.sp_backend.watch.parent import LAUNCHER_VARIABLE

_LOOPBACK = "127.0.0.1"


def main(words: Sequence[str]) -> int:
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from wan_sp.sp_backend.devices import resolve_devices
    from wan_sp.sp_backend.mesh import DEVICES_VARIABLE
    from wan_sp.sp_backend.watch.launched import Overseer
    from wan_sp.sp_backend.watch.watchdog import cause_of_death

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
    if not (args.no_python or args.run_path):
        args.training_script_args[:0] = ["-m"] * args.module + [args.training_script]
        args.module, args.training_script = False, str(Path(__file__).with_name("rank.py"))

    overseer = Overseer()
    try:
        with ExitStack() as stack:
            if args.nnodes in ("1", "1:1"):
                stack.callback(lambda store: None, _meet_on_loopback(args))  # It serves while it is held.
            scratch = stack.enter_context(Scratch.temporary())
            os.environ[LAUNCHER_VARIABLE] = f"{os.getpid()} {scratch}"
            if not args.log_dir and args.redirects == args.tee == "0":  # torchrun never removes its own.
                args.log_dir = str(scratch)
            with overseer:
                torchrun.run(args)
    except ChildFailedError as error:
        if overseer.verdict:
            raise overseer.verdict from None
        rank, failure = error.get_first_failure()
        print(f"wan-sp: rank {rank} {cause_of_death(failure.exitcode)}.", file=sys.stderr)
        return failure.exitcode if failure.exitcode > 0 else 1
    except SignalException as stopped:
        return 128 + stopped.sigval
    return 0


def _meet_on_loopback(args: argparse.Namespace) -> object:
    """Open the store that torchrun will share. Its own would listen on every interface."""
    from torch.distributed import TCPStore

    from wan_sp.sp_backend.mesh import loopback_variables

    named = args.rdzv_endpoint.rpartition(":")[2]
    port = int(named) if named.isdecimal() else args.master_port or 0
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"The port {port} cannot be used ({error}); name none, to get a free one."
        ) from error
    args.master_addr = args.local_addr = _LOOPBACK
    args.master_port = listener.getsockname()[1]
    args.standalone, args.rdzv_backend, args.rdzv_endpoint, args.node_rank = False, "static", "", 0
    os.environ.update(loopback_variables())
    return TCPStore(
        _LOOPBACK,
        args.master_port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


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
