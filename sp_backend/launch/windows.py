"""Adapt torchrun to Windows, which may have no libuv store, and cannot send a signal to one process."""

import argparse
import contextlib
import os
import signal

import psutil
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from wan_sp.sp_backend.errors import InputError
from wan_sp.sp_backend.interpreter import python_command
from wan_sp.sp_backend.torch_build import avoid_libuv_store


def adapt_torchrun(args: argparse.Namespace) -> set[int]:
    """Change torchrun for the rest of this process's life, and its arguments in place.

    Return a set that will collect the process ids of the ranks that torchrun ends. Their exit statuses
    do not tell them from ranks that failed.
    """
    if args.run_path:
        raise InputError("--run-path cannot end its ranks on Windows; leave it out.")
    avoid_libuv_store()
    names = (name.strip() for name in args.signals_to_handle.split(","))
    args.signals_to_handle = ",".join(name for name in names if hasattr(signal, name)) or "SIGINT"
    if not args.no_python and "PYTHON_EXEC" not in os.environ:
        program, variables = python_command()
        os.environ.update(variables, PYTHON_EXEC=program)

    ended: set[int] = set()
    terminate = SubprocessHandler.close

    def close(handler: SubprocessHandler, death_sig: signal.Signals | None = None) -> None:
        """End a rank and its children. torchrun would send Ctrl-C to the whole console, itself included."""
        if death_sig == signal.SIGINT:  # The ranks got it too. torchrun calls again if they stay.
            return
        ended.add(handler.proc.pid)
        descendants = []
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(handler.proc.pid).children(recursive=True)
        terminate(handler, signal.SIGTERM)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()

    SubprocessHandler.close = close  # type: ignore[assignment, method-assign]
    return ended
