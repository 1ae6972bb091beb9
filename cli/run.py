"""Run a script on several ranks, through torchrun."""

import argparse
import json
import os
import sys
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from wan_sp.cli.arguments import Parser, add_rank_arguments
from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.health.parent import LAUNCHER_VARIABLE, RANK_VARIABLES
from wan_sp.sp_backend.launch.job_control import forward_ctrl_z
from wan_sp.sp_backend.tempdir import ScratchDir, remove_scratch

if TYPE_CHECKING:
    from wan_sp.sp_backend.launch.supervisor import ExitReason

_STATIC_PORT, _C10D_PORT, _RENDEZVOUS_SECONDS = 29500, 29400, 600  # As in torchrun.


def main(words: Sequence[str]) -> int:
    from wan_sp.sp_backend.torch_build import check_distributed, check_gloo

    check_distributed("`wan-sp run`", "run the script with plain Python")

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException

    from wan_sp.sp_backend.devices import resolve_devices
    from wan_sp.sp_backend.gpu_visibility import confining_variables
    from wan_sp.sp_backend.launch.windows import adapt_torchrun
    from wan_sp.sp_backend.mesh import DEVICES_VARIABLE

    parser = Parser(
        prog="wan-sp run",
        description=f"{__doc__} All of torchrun's flags pass through, those for several hosts too.",
        parents=[torchrun.get_args_parser()],
        add_help=False,
    )
    add_rank_arguments(parser)
    # torchrun's defaults would look like choices: one rank, and in older releases a fixed port.
    parser.set_defaults(**{x: os.environ.get(f"PET_{x.upper()}") for x in ("nproc_per_node", "master_port")})
    args = parser.parse_args(words)
    if words[-len(args.training_script_args) - 1] == "--":  # argparse drops one that follows the script.
        args.training_script_args.insert(0, "--")
    if not (args.module or args.no_python or Path(args.training_script).exists()):
        raise InputError(f"The script {args.training_script!r} does not exist; check the path.")

    devices = resolve_devices(_ranks_on_this_host(args), args.devices)
    ranks, is_one_host = len(devices), args.nnodes in ("1", "1:1")
    if ranks > 1 or not is_one_host:
        check_gloo()
    ended = adapt_torchrun(args) if sys.platform == "win32" else ()
    args.nproc_per_node = str(ranks)
    if args.devices:
        os.environ[DEVICES_VARIABLE] = args.devices
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // ranks)))

    try:
        with ScratchDir.temporary() as scratch:
            if not (args.no_python or args.run_path):
                args.training_script_args[:0] = ["-m"] * args.module + [args.training_script]
                args.module, args.training_script = False, str(Path(__file__).with_name("rank.py"))
                os.environ[LAUNCHER_VARIABLE] = f"{os.getpid()} {scratch}"
                is_confined_already = getattr(args, "virtual_local_rank", False)
                variables = [{} if is_confined_already else confining_variables(x) for x in devices]
                os.environ[RANK_VARIABLES] = json.dumps(variables)
            _escape_macros(args)
            if not args.log_dir and args.redirects == args.tee == "0":  # torchrun never removes its own.
                args.log_dir = str(scratch)
            run = _run_on_one_host if is_one_host else _run_on_several_hosts
            reason = run(args, scratch, ended)
    except SignalException as stopped:
        return 128 + stopped.sigval
    if reason.cause:
        _report(reason.cause)
    return reason.status


def _escape_macros(args: argparse.Namespace) -> None:
    """Double each `$`, since torchrun treats the arguments of what it starts as `string.Template`s."""
    args.training_script_args = [word.replace("$", "$$") for word in args.training_script_args]
    if args.run_path or not args.no_python:  # Then the script is an argument too.
        args.training_script = args.training_script.replace("$", "$$")


def _report(cause: str) -> None:
    print(f"wan-sp: {cause}", file=sys.stderr, flush=True)


def _run_on_one_host(args: argparse.Namespace, scratch: Path, ended: Collection[int]) -> "ExitReason":
    from wan_sp.sp_backend.launch.addresses import LOOPBACK
    from wan_sp.sp_backend.launch.rendezvous import serve_store
    from wan_sp.sp_backend.mesh import loopback_variables

    named = args.rdzv_endpoint.rpartition(":")[2]
    port = int(named) if named.isdecimal() else args.master_port or 0
    store = serve_store(LOOPBACK, 0 if args.standalone else port)  # It serves while it is held.
    args.master_addr, args.local_addr, args.master_port = LOOPBACK, LOOPBACK, store.port
    args.standalone, args.rdzv_backend, args.rdzv_endpoint, args.node_rank = False, "static", "", 0
    os.environ.update(loopback_variables())
    return _launch(args, scratch, ended)


def _run_on_several_hosts(args: argparse.Namespace, scratch: Path, ended: Collection[int]) -> "ExitReason":
    from torch.distributed.elastic.rendezvous import RendezvousParameters
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
    from torch.distributed.run import get_rdzv_endpoint, parse_min_max_nnodes

    from wan_sp.sp_backend.launch.addresses import endpoint, interface_variables
    from wan_sp.sp_backend.launch.host_monitor import HostMonitor
    from wan_sp.sp_backend.launch.rendezvous import join_rendezvous, serve_store
    from wan_sp.sp_backend.torch_internals import open_elastic_stores_with, parse_rendezvous_config

    fewest, most = parse_min_max_nnodes(args.nnodes)
    is_static = args.rdzv_backend == "static"
    args.master_port = args.master_port or _STATIC_PORT
    usual_port = args.master_port if is_static else _C10D_PORT
    try:
        options = parse_rendezvous_config(args.rdzv_conf)
        given = RendezvousParameters(args.rdzv_backend, "", args.rdzv_id, fewest, most, **options)
        seconds = given.get_as_int("timeout" if is_static else "join_timeout") or _RENDEZVOUS_SECONDS
        is_first = args.node_rank == 0 if is_static else given.get_as_bool("is_host")
        first, port = parse_rendezvous_endpoint(get_rdzv_endpoint(args), usual_port)
    except ValueError as error:
        raise InputError(
            f"The flags for several hosts are not valid ({error}); see `wan-sp run -h`."
        ) from error
    if args.standalone or args.rdzv_backend not in ("static", "c10d") or options.get("store_type") == "file":
        return _launch(args, scratch, ended)
    if is_static and args.node_rank not in range(most):
        raise InputError(f"--node-rank {args.node_rank} is not valid; number the hosts from 0 to {most - 1}.")

    if fewest > 1:
        _report(f"Waiting for {fewest} hosts to meet at {first}, port {port}.")
    rendezvous = join_rendezvous(
        first, port, is_first, fewest, args.rdzv_id, seconds, args.local_addr, _report
    )
    args.rdzv_endpoint = endpoint(rendezvous.store_address, port)
    args.local_addr = args.local_addr or rendezvous.address
    for name, value in (
        interface_variables(args.local_addr) or interface_variables(rendezvous.address)
    ).items():
        os.environ.setdefault(name, value)
    if fewest != most or args.max_restarts:  # Hosts may come and go.
        if not is_static:
            is_host = f"is_host={rendezvous.is_first}"  # torchrun would go by this host's name.
            args.rdzv_conf = ",".join(filter(None, [args.rdzv_conf.strip(), is_host]))
            open_elastic_stores_with(partial(serve_store, args.local_addr))
        return _launch(args, scratch, ended)
    if not is_static:  # The hosts have their numbers. torchrun's c10d rendezvous would unpickle.
        if rendezvous.number > most:
            raise InputError(f"The run at {first} has its {most} hosts already; raise --nnodes on all.")
        args.rdzv_backend, args.node_rank = "static", rendezvous.number - 1

    def abort(failure: str) -> None:
        _report(failure)
        remove_scratch(scratch)
        os._exit(1)

    monitor = HostMonitor(rendezvous, first, abort)
    return monitor.leave(_launch(args, scratch, ended))


def _launch(args: argparse.Namespace, scratch: Path, ended: Collection[int]) -> "ExitReason":
    from torch.distributed import DistError
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from wan_sp.sp_backend.launch.supervisor import ExitReason, Supervisor, first_cause

    supervisor = Supervisor()
    try:
        with supervisor, forward_ctrl_z():
            torchrun.run(args)
    except ChildFailedError as error:
        return (
            ExitReason(str(supervisor.failure), 1)
            if supervisor.failure
            else first_cause(scratch, error.failures, ended)
        )
    except SignalException as stopped:
        return ExitReason(f"The run was interrupted by {stopped.sigval.name}.", 128 + stopped.sigval)
    except (DistError, RendezvousError) as error:
        cause = str(error).partition("\n")[0]
        return ExitReason(
            f"torchrun lost touch with the run ({cause}); check each host and the network.", 1, True
        )
    return ExitReason()


def _ranks_on_this_host(args: argparse.Namespace) -> int | None:
    from torch.distributed.run import determine_local_world_size, parse_min_max_nnodes

    try:
        fewest, hosts = parse_min_max_nnodes(args.nnodes)
        ranks = determine_local_world_size(args.nproc_per_node) if args.nproc_per_node else None
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"--nnodes or --nproc-per-node is not valid ({error}); give whole numbers."
        ) from error
    if not 1 <= fewest <= hosts:
        raise InputError(f"--nnodes {args.nnodes} is not valid; give a number from 1, or FEWEST:MOST.")
    if args.sp_degree is None:
        return ranks
    if fewest != hosts or args.sp_degree != hosts * (ranks or args.sp_degree // hosts):
        raise InputError(
            f"--sp-degree {args.sp_degree} is the number of ranks on all hosts together, and does not fit "
            f"--nnodes {args.nnodes} with {ranks or 'equally many'} on each; change it, or leave it out."
        )
    return args.sp_degree // hosts
