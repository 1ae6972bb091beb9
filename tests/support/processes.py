"""Start programs as a user would, and see what they leave behind."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

PROGRAMS = Path(__file__).parents[1] / "programs"


def python(*args, cwd, env=None, stdin=None, check=True, timeout=300, program=sys.executable):
    done = subprocess.run(
        [program, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def listening(pids):
    """The addresses on which these processes listen."""
    sockets = (each for pid in pids for each in psutil.Process(pid).net_connections())
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
