"""The script that starts a worker: `python boot.py`, with its config on standard input.

It is a script, not a `multiprocessing` target, so the caller's `__main__` is never imported again.
Calls come in on standard input and replies leave on standard output: there is no port to reach.
"""

import contextlib
import importlib.util
import json
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller to act on.
    import_this_copy()

    from wan_sp.sp_backend.safe_stdio import protect_streams

    protect_streams()
    calls, replies = _take_standard_streams()
    config = json.loads(calls.readline())
    _import_as_caller(config)

    from wan_sp.sp_backend.health.heartbeat import StackSampler
    from wan_sp.sp_backend.health.parent import watch_parent
    from wan_sp.sp_backend.imports import importing_for_good
    from wan_sp.sp_backend.pool import channel, log_relay
    from wan_sp.sp_backend.tempdir import remove_scratch

    inbox: queue.SimpleQueue[list[bytearray]] = queue.SimpleQueue()
    cancelled: set[int] = set()
    sampler, sending = StackSampler(config["device"]), threading.Lock()

    def send(kind: bytes, message: Sequence[channel.Buffer] = ()) -> None:
        with sending:
            channel.send(replies, [kind, *message])

    def end_with_parent() -> None:
        remove_scratch(Path(config["scratch"]))
        os._exit(0)

    def act_on(kind: bytearray, *message: bytearray) -> None:
        if kind == channel.CALL:
            inbox.put(list(message))
        elif kind == channel.CANCEL:
            cancelled.add(int(message[0]))
        elif kind == channel.HEARTBEAT:
            send(channel.HEARTBEAT, [pickle.dumps(sampler.take())])
        else:
            send(channel.PING)

    def listen() -> None:
        with contextlib.suppress(EOFError, BrokenPipeError):
            while True:
                act_on(*channel.receive(calls))
        end_with_parent()

    # The end of the pipe is not enough: a fork of the parent, such as a data loader, can hold it open.
    watch_parent(config["parent"], end_with_parent)
    try:
        channel.greet(replies)
        threading.Thread(target=listen, daemon=True).start()
        log_relay.send_records(lambda record: send(channel.LOG, [record]))

        with importing_for_good():
            from wan_sp.sp_backend.pool.worker import serve

        serve(inbox.get, lambda reply: send(channel.CALL, reply), cancelled)
    except BrokenPipeError:
        end_with_parent()


def _import_as_caller(config: dict[str, Any]) -> None:
    """Take the caller's `sys.path`, but let nothing that was added to it hide a library."""
    from wan_sp.sp_backend.imports import PreferringFinder

    trusted = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]
    sys.path[:] = config["sys_path"]
    PreferringFinder(trusted, config["module_homes"]).install()
    sys.modules.update(dict.fromkeys(config["broken_modules"]))


def _take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Keep the two pipes for messages, and send whatever else is printed to standard error."""
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return calls, replies


def import_this_copy() -> None:
    """Import the package that holds this file, whether or not it is installed."""
    spec = importlib.util.spec_from_file_location("wan_sp", Path(__file__).parents[2] / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["wan_sp"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["wan_sp"])


if __name__ == "__main__":
    main()
