"""Choose the subcommand, and turn our errors into one line."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence

import wan_sp
from wan_sp.cli import benchmark, demo, doctor, generate, plan, run, selftest, train
from wan_sp.cli.arguments import Parser
from wan_sp.models.optional_libraries import disable_broken_kernels
from wan_sp.sp_backend.errors import InputError, WanSPError
from wan_sp.sp_backend.safe_stdio import protect_streams


def main(argv: Sequence[str] | None = None) -> int:
    protect_streams()
    words = list(sys.argv[1:] if argv is None else argv)
    terminate = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Clean up first.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if words[:1] == ["run"]:  # Its arguments are torchrun's.
                return run.main(words[1:])
            args = _parser().parse_args(words)
            disable_broken_kernels()
            return args.main(args) or 0
    except WanSPError as error:
        print(f"wan-sp: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("wan-sp: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, terminate)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="wan-sp", description="Make one Wan video on all of your GPUs.")
    parser.add_argument("--version", action="version", version=f"wan-sp {wan_sp.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, generate, doctor, selftest, plan, benchmark, train):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    commands.add_parser("run", help=run.__doc__)
    return parser


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    print(f"wan-sp: warning: {message}", file=sys.stderr)
