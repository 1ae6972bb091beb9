"""Fine-tune Wan as a TOML file says, with each clip shared among the ranks."""

import argparse
import sys
import warnings
from pathlib import Path

from wan_sp.cli import run
from wan_sp.cli.arguments import add_rank_arguments, whole_number
from wan_sp.cli.console import quiet_imports, say
from wan_sp.sp_backend.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", type=Path, metavar="FILE", help="run it again to go on from the last checkpoint")
    add_rank_arguments(parser)
    add(
        "--replicas",
        type=whole_number(1),
        metavar="M",
        help="groups of --sp-degree ranks, on different clips",
    )
    add("--checked", action="store_true", help=argparse.SUPPRESS)  # For the ranks that we start.


def main(args: argparse.Namespace) -> int:
    from wan_sp.sp_backend.torch_build import check_distributed, check_gloo

    check_distributed("`wan-sp train`, for its checkpoints,")
    with quiet_imports():
        from wan_sp.sp_backend.devices import CPU, resolve_devices
        from wan_sp.sp_backend.launch.world import IF_LEFT_OVER
        from wan_sp.sp_backend.mesh import Mesh, init_mesh, launched_world_size
        from wan_sp.training import loop
        from wan_sp.training.config import read_config
        from wan_sp.training.failures import RunStopped
        from wan_sp.training.run_spec import RunSpec

    launched = launched_world_size()
    ranks = launched or len(
        resolve_devices(args.sp_degree and args.sp_degree * (args.replicas or 1), args.devices)
    )
    degree = args.sp_degree or ranks // (args.replicas or 1)
    if not degree or ranks != degree * (args.replicas or ranks // degree):
        remedy = f"give both, or {IF_LEFT_OVER}" if launched else "give both"
        raise InputError(f"--sp-degree times --replicas must be the number of ranks, {ranks}; {remedy}.")
    with warnings.catch_warnings():
        if args.checked:
            warnings.simplefilter("ignore")
        spec = RunSpec.of(read_config(args.config))

    if ranks > 1 and not launched:
        check_gloo()
        loop.check(spec, Mesh.solo(CPU), ranks // degree)
        devices = ["--devices", args.devices] if args.devices else []
        train = [
            "-m",
            "wan_sp",
            "train",
            str(args.config.absolute()),
            "--sp-degree",
            str(degree),
            "--checked",
        ]
        return run.main(["--sp-degree", str(ranks), *devices, *train])

    with init_mesh(degree, devices=args.devices) as mesh:
        if not args.checked:
            loop.check(spec, mesh, mesh.dp.size)
        try:
            result = loop.train(spec, mesh, say)
        except RunStopped as stopped:
            if mesh.is_leader:
                print(f"wan-sp: {stopped}", file=sys.stderr)
            mesh.all_gather_object(None)  # torchrun ends all ranks as soon as one has failed.
            return stopped.status
        if mesh.is_leader:
            say(f"Wrote {result}")
    return 0
