"""Run a command on an open or a held link. Holding one needs Linux with `unshare` and `tc`."""

import os
import subprocess
from collections.abc import Sequence


def run_on_link(command: Sequence[str], megabits: int | None) -> None:
    """Run a command, with `megabits` in a network namespace whose loopback is held to that rate."""
    if megabits:
        hold = f"ip link set lo up && tc qdisc add dev lo root tbf rate {megabits}mbit burst 256kb latency 2s"
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{hold} && exec "$@"', "sh", *command]
    subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)


def link_name(megabits: int) -> str:
    return f"link held to {megabits} Mbit/s" if megabits else "open link"
