"""Turn the first Ctrl-C or SIGTERM into a request to stop, so that ranks can save their work first.

A second signal ends them at once. Under `wan-sp run` the launcher passes the request on, by renaming a file
that each rank keeps in its temporary folder: Windows cannot signal one process, and where the launcher and
the ranks get the same signal, passing that on would make it two.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
from torch.distributed.elastic.multiprocessing.api import PContext, SignalException

from wan_sp.sp_backend.health.parent import LAUNCHER_VARIABLE

_NOTICE = "\nwan-sp: stopping once the work so far is saved; a second Ctrl-C ends it at once."
_LISTENING, _REQUESTED = ".listening", ".stop"
_ECHO_SECONDS = 0.1
"""Signals this close count as one: `timeout` sends its own both to the command and to its process group."""
_POLL_SECONDS, _EXIT_POLLS = 0.05, 200


class StopRequest:
    """Within a `with` block in the main thread, notes the first signal, and exits at the second."""

    def __init__(self, is_leader: bool) -> None:
        self._number = 0
        self._launcher, scratch = _launcher()
        self._mark = scratch / f"{os.getpid()}{_LISTENING}" if scratch else None
        self._announces = is_leader and not scratch

    @property
    def signal_number(self) -> int:
        """The signal that asked this rank to stop, or 0. A request through the launcher counts as SIGINT."""
        is_relayed = self._mark and self._mark.with_suffix(_REQUESTED).exists()
        return self._number or (int(signal.SIGINT) if is_relayed else 0)

    def __enter__(self) -> "StopRequest":
        with contextlib.ExitStack() as undo:
            # Python runs a handler only once torch's call has returned, so a thread counts the signals.
            reader, writer = map(undo.enter_context, socket.socketpair())
            writer.setblocking(False)
            counter = threading.Thread(target=self._count, args=(reader, _signals()), daemon=True)
            counter.start()
            undo.callback(counter.join)
            undo.callback(writer.shutdown, socket.SHUT_WR)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            for number in _signals():
                undo.callback(signal.signal, number, signal.signal(number, self._note))
            if self._mark:
                with contextlib.suppress(OSError):  # Then the launcher passes the signal itself on.
                    self._mark.touch()
                    undo.callback(self._mark.unlink, missing_ok=True)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._undo.close()

    def _note(self, number: int, _: FrameType | None) -> None:
        self._number = self._number or number

    def _count(self, reader: socket.socket, numbers: Collection[int]) -> None:
        first = None
        while received := reader.recv(1):
            if (number := received[0]) not in numbers:
                continue
            if self._has_lost_a_peer() or (first is not None and _is_second(number, first)):
                os._exit(128 + number)
            if first is None:
                first = time.monotonic()
                if self._announces:
                    print(_NOTICE, file=sys.stderr)

    def _has_lost_a_peer(self) -> bool:
        """Whether a rank has gone, so that nothing can be saved. torchrun then sends the others SIGTERM."""
        if not self._launcher:
            return False
        try:
            ranks = psutil.Process(self._launcher).children()
        except psutil.NoSuchProcess:
            return True
        return len(ranks) < int(os.environ.get("LOCAL_WORLD_SIZE", 0))


@contextlib.contextmanager
def relay_stop_requests(kill_ranks: Callable[[], None]) -> Iterator[None]:
    """Within a `with` block, have torchrun wait for ranks that are in a `StopRequest`, however long.

    By itself it kills them after 30 s, which may be less than one step. Other ranks it ends as usual.
    """
    start, first = PContext.start, None

    def handle(ranks: PContext, end_run: Any, number: int, frame: FrameType | None) -> None:
        nonlocal first
        if first is not None:
            if not _is_second(number, first):
                return
            kill_ranks()
        elif marks := _listening_marks():
            first = time.monotonic()
            for mark in marks:
                with contextlib.suppress(OSError):  # That rank has just finished.
                    mark.rename(mark.with_suffix(_REQUESTED))
            print(_NOTICE, file=sys.stderr)
            _wait_for(ranks.pids().values())
        if not callable(end_run):  # torchrun has no handler for Ctrl-Break.
            raise SignalException("The run was interrupted.", signal.Signals(number))
        end_run(number, frame)

    def start_and_listen(ranks: PContext) -> None:
        start(ranks)  # It installs torchrun's handlers.
        for number in _signals():
            signal.signal(number, partial(handle, ranks, signal.getsignal(number)))

    before = {number: signal.getsignal(number) for number in _signals()}
    PContext.start = start_and_listen  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        PContext.start = start  # type: ignore[method-assign]
        for number, handler in before.items():
            signal.signal(number, handler)


def _signals() -> list[int]:
    """List this system's signals that ask a program to end, but for ignored ones, as under `nohup`."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def _is_second(number: int, first: float) -> bool:
    """Whether a signal means "at once". A terminal that is closed may send several SIGHUPs."""
    return signal.Signals(number).name != "SIGHUP" and time.monotonic() - first > _ECHO_SECONDS


def _launcher() -> tuple[int, Path | None]:
    """Return the process id and the temporary folder of `wan-sp run`, in it and in its ranks."""
    pid, _, scratch = os.environ.get(LAUNCHER_VARIABLE, "0").partition(" ")
    return int(pid), Path(scratch) if scratch else None


def _listening_marks() -> list[Path]:
    scratch = _launcher()[1]
    return list(scratch.glob(f"*{_LISTENING}")) if scratch else []


def _wait_for(pids: Collection[int]) -> None:
    """Wait until one process has ended, and a little for the others. torchrun collects their statuses."""
    while all(map(_is_running, pids)):
        time.sleep(_POLL_SECONDS)
    for _ in range(_EXIT_POLLS):
        if not any(map(_is_running, pids)):
            return
        time.sleep(_POLL_SECONDS)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
