"""Check and time wan-sp against stock on this machine, in eight minutes at most. It needs no download."""

import argparse
import os
import sys
import threading
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path

from wan_sp.cli.arguments import add_rank_arguments
from wan_sp.cli.console import quiet_imports, say
from wan_sp.sp_backend.errors import InputError, WanSPError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rank_arguments(parser)
    parser.add_argument(
        "--comfyui",
        type=Path,
        metavar="FOLDER",
        help="ComfyUI's folder, to check the nodes too (default: the one that this runs in)",
    )


def main(args: argparse.Namespace) -> None:
    with quiet_imports():
        from wan_sp.pipelines.generate import quiet_loading
        from wan_sp.sp_backend.devices import resolve_devices
        from wan_sp.sp_backend.mesh import check_not_launched
        from wan_sp.sp_backend.pool.pool import Pool
        from wan_sp.sp_backend.tempdir import ScratchDir
        from wan_sp.sp_backend.transport import TRANSPORT_VARIABLE, has_nccl, read_transport
        from wan_sp.tools.comfyui import find_comfyui, start_comfyui
        from wan_sp.tools.measure.machine import describe_ranks, survey_kernels
        from wan_sp.tools.measure.selftest import Selftest
        from wan_sp.tools.measure.selftest_report import Row, SelftestReport
        from wan_sp.tools.measure.time_limit import LAST_SECOND, Attempt, TimeLimit

    check_not_launched("wan-sp selftest")
    available = resolve_devices(None, args.devices)
    if len(available) > 1:
        devices = resolve_devices(args.sp_degree, args.devices)
    elif available[0].type == "cpu":
        devices = resolve_devices(args.sp_degree or 2, "cpu")
    else:
        devices = available * (args.sp_degree or 2)
    if len(devices) == 1:
        raise InputError(
            "wan-sp selftest needs two ranks or more, which may share a GPU; leave --sp-degree out."
        )
    is_shared = len(set(devices)) < len(devices)

    with ExitStack() as stack:
        stack.enter_context(quiet_loading())
        stack.enter_context(quiet_imports())  # What matters of the logs is in the report.
        scratch = ScratchDir.temporary()
        selftest = Selftest(pool := Pool.shared(devices), stack.enter_context(scratch))
        report = SelftestReport(selftest.case, devices)
        report.no_comfyui = start_comfyui(find_comfyui(args.comfyui), devices[0])
        limit = stack.enter_context(closing(TimeLimit(pool)))
        stack.callback(lambda: say(str(report)))  # Also after Ctrl-C, with what there is.

        def give_up() -> None:
            """Print the report so far and exit.

            Stock runs in this process, where nothing else can stop it.
            """
            say(f"{report}\n\nThe time was up in the middle of the next check.")
            scratch.close()
            os._exit(1)

        last_resort = threading.Timer(LAST_SECOND, give_up)
        last_resort.start()
        stack.callback(last_resort.cancel)

        # Real NCCL ranks on a shared GPU. If they cannot start, the checks run through host memory.
        tries_nccl = read_transport(devices[0]) == "auto" and is_shared and has_nccl(devices[0])
        if tries_nccl:
            os.environ[TRANSPORT_VARIABLE] = "nccl"
            stack.callback(os.environ.pop, TRANSPORT_VARIABLE, None)
        links = limit.run(partial(describe_ranks, pool))
        if tries_nccl and links.failure:
            del os.environ[TRANSPORT_VARIABLE]
        kernels = limit.run(lambda: pool.submit(survey_kernels).result())
        report.ranks, report.kernels = links.value or (), kernels.value or ()
        report.fallbacks = pool.fallbacks
        for name, attempt in (("links", links), ("kernels", kernels)):
            if attempt.failure:
                report.rows[name] = Row.of(Attempt(failure=attempt.failure, details=attempt.details))

        checks = selftest.checks()
        if not report.no_comfyui:
            from wan_sp.tools.measure import selftest_comfyui

            checks = chain(selftest_comfyui.checks(selftest), checks)
        for check in checks:
            run = partial(selftest.run, check)
            report.rows[check.name] = Row.of(
                Attempt(skipped=check.obstacle) if check.obstacle else limit.run(run)
            )
            print(f"{check.name}: {report.rows[check.name].verdict}", file=sys.stderr, flush=True)
    if report.failed:
        raise WanSPError(f"{len(report.failed)} check(s) failed; please report this table as a bug.")
