"""What the scripts share: their command line, fresh processes on a link of some speed, and the table."""

import argparse
import functools
import inspect
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wan_sp.tools.measure.runner import Outcome, Sample, Work
from wan_sp.tools.measure.table import COLUMNS, Column, cells, markdown

Command = Callable[..., None]

STOCK, BOTH_CORES = "stock, one thread", "stock on both cores at once"

_LINK_VARIABLE = "BENCHMARK_LINK"
_TC = "tc qdisc replace dev lo root tbf rate {}mbit burst 256kb latency 2s"


def main(*commands: Command) -> None:
    """Run the function that the command line names, or else the first. Its parameters are the flags."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    subparsers = parser.add_subparsers()
    for command in commands:
        name, text = command.__name__.replace("_", "-"), inspect.getdoc(command) or ""
        subparser = subparsers.add_parser(name, help=text.partition("\n")[0], description=text)
        subparser.set_defaults(command=command)
        for parameter in inspect.signature(command).parameters.values():
            flag, default = "--" + parameter.name.replace("_", "-"), parameter.default
            if default is parameter.empty:
                subparser.add_argument(parameter.name)
            elif isinstance(default, bool):
                subparser.add_argument(flag, action="store_true")
            elif isinstance(default, tuple):
                subparser.add_argument(flag, nargs="+", type=type(default[0]), default=default)
            else:
                subparser.add_argument(flag, type=type(default), default=default)
    words = sys.argv[1:]
    if not (words and words[0] in (*subparsers.choices, "-h", "--help")):
        words.insert(0, next(iter(subparsers.choices)))
    options = vars(parser.parse_args(words))
    options.pop("command")(**options)


def relaunched(on_two_ranks: bool = False) -> Callable[[Command], Command]:
    """Run a command in fresh processes of one thread each, once for each of its `links`, if it has those.

    A link is in Mbit/s, and 0 is the open one. A held link stands in for PCIe: it is the loopback of a
    network namespace, which needs Linux with `unshare` and `tc`. The command gets one link at a time.
    """
    launcher = ["-m", "wan_sp", "run", "--sp-degree", "2", "--devices", "cpu"] if on_two_ranks else []

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**options: Any) -> None:
            if link := os.environ.get(_LINK_VARIABLE):
                command(**options | ({"links": [int(link)]} if "links" in options else {}))
                return
            for megabits in options.get("links", [0]):
                environment = {**os.environ, "OMP_NUM_THREADS": "1", _LINK_VARIABLE: str(megabits)}
                words = [*_holding(megabits), sys.executable, *launcher, *sys.argv]
                subprocess.run(words, env=environment, check=True)

        return run

    return decorate


def _holding(megabits: int) -> list[str]:
    hold = f"ip link set lo up && {_TC.format(megabits)}"
    return (
        ["unshare", "--map-root-user", "--net", "sh", "-c", f'{hold} && exec "$@"', "sh"] if megabits else []
    )


def hold_link(megabits: int) -> None:
    """Change the rate of the link that a relaunched command is held to."""
    if not int(os.environ.get(_LINK_VARIABLE, 0)):
        sys.exit("Only a command that runs on a held link can change it; give --links a rate other than 0.")
    subprocess.run(_TC.format(megabits).split(), check=True)


def link_name(megabits: int) -> str:
    return f"link held to {megabits} Mbit/s" if megabits else "open link"


def halved(work: Work) -> Work:
    """Return the time for each of two copies of stock that run at once: what two cores can give."""

    def run(turn: int) -> Sample:
        return Sample(seconds=work(turn).seconds / 2)

    return run


def report(title: str, outcomes: Sequence[Outcome], more: Mapping[str, Column] = {}) -> None:
    """Print the table, with any `more` columns."""
    columns = {**COLUMNS, **more}
    table = markdown(["", *columns], (cells(outcome, columns) for outcome in outcomes))
    print(f"\n{title}, medians of {len(outcomes[0].samples)}\n\n{table}", flush=True)


def planned(seconds: Mapping[str, float]) -> dict[str, Column]:
    """Return a column with the seconds that the plan predicts for some variants, and how far off it is."""

    def cell(outcome: Outcome) -> str:
        plan = seconds.get(outcome.variant.name)
        return f"{plan:.2f} ({plan / statistics.median(outcome.seconds) - 1:+.0%})" if plan else ""

    return {"Plan's seconds": cell}
