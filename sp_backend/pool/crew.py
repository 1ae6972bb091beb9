"""One set of worker processes, from their start to their first failure.

A process group cannot be trusted or restarted once a rank has failed, so the first failure ends
every worker and every call in flight. Each worker answers its calls in order.
"""

import contextlib
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from wan_sp.sp_backend.errors import WanSPError, WorkerError
from wan_sp.sp_backend.mesh import loopback_variables
from wan_sp.sp_backend.pool import channel, worker
from wan_sp.sp_backend.pool.channel import Buffer
from wan_sp.sp_backend.pool.packing import pack, unpack
from wan_sp.sp_backend.pool.results import Results
from wan_sp.sp_backend.pool.worker import Failure, Header

_DEATH_NOTICE_SECONDS = 0.2
"""How long a death may take to show, after a peer has reported the lost connection."""


@dataclass(eq=False)
class _Call:
    header: Header
    ranks: list[int]
    replies: dict[int, Any] = field(default_factory=dict)
    results: Results = field(default_factory=Results)


class Crew:
    def __init__(self, devices: Sequence[torch.device], scratch: Path) -> None:
        self.failure: WanSPError | None = None
        self._lock = threading.RLock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._outboxes = [queue.SimpleQueue[Sequence[Buffer] | None]() for _ in devices]
        self._awaited = [deque[_Call]() for _ in devices]

        orders = json.dumps({"sys_path": [str(entry) for entry in sys.path], "scratch": str(scratch)})
        command = [sys.executable, str(Path(__file__).with_name("boot.py"))]
        environment = _environment(len(devices))
        try:
            for rank in range(len(devices)):
                self._processes.append(
                    subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
                )
                threading.Thread(target=self._write, args=(rank, orders), daemon=True).start()
                threading.Thread(target=self._read, args=(rank,), daemon=True).start()
        except BaseException:
            self.stop()
            raise
        store = str(scratch / f"store-{uuid.uuid4().hex}")
        seats = {rank: (store, rank, len(devices), device) for rank, device in enumerate(devices)}
        self.submit(Header(), {rank: pack((worker.join, seat)) for rank, seat in seats.items()})

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def submit(self, header: Header, jobs: Mapping[int, Sequence[Buffer]]) -> Results:
        """Send each of these ranks its packed job, without waiting for the pipes."""
        call = _Call(header, sorted(jobs))
        with self._lock:
            if self.failure:
                call.results.set_exception(self.failure)
                return call.results
            for rank, job in jobs.items():
                self._awaited[rank].append(call)
                self._outboxes[rank].put([pickle.dumps(header), *job])
        return call.results

    def stop(self, failure: WanSPError | None = None) -> None:
        """End the workers, and fail the calls in flight. They hold nothing that needs saving."""
        with self._lock:
            if self.failure:
                return
            self.failure = failure or WanSPError("The workers were closed while a call was in flight.")
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()
            for outbox, awaited in zip(self._outboxes, self._awaited, strict=True):
                outbox.put(None)
                while awaited:
                    if not (results := awaited.popleft().results).done():
                        results.set_exception(self.failure)

    def _write(self, rank: int, orders: str) -> None:
        pipe = self._processes[rank].stdin
        assert pipe is not None
        with contextlib.suppress(OSError), pipe:  # The reader reports a death.
            pipe.write(f"{orders}\n".encode())
            while (message := self._outboxes[rank].get()) is not None:
                channel.send(pipe, message)
                del message  # It may be large, and the next may be long in coming.

    def _read(self, rank: int) -> None:
        pipe = self._processes[rank].stdout
        assert pipe is not None
        with pipe:
            try:
                while (line := pipe.readline()) and not line.endswith(channel.GREETING):
                    pass
                while True:
                    self._accept(rank, unpack(channel.receive(pipe)))
            except (EOFError, OSError):
                self.stop(self._death(rank))
            except Exception as error:  # noqa: BLE001 - or the callers would wait for ever
                self.stop(WorkerError(f"The reply of rank {rank} could not be read: {error!r}", rank))

    def _accept(self, rank: int, reply: Any) -> None:
        with self._lock:
            if self.failure:
                return
            call = self._awaited[rank][0]
            call.replies[rank] = reply
            if isinstance(reply, Failure) and not call.header.local:
                time.sleep(_DEATH_NOTICE_SECONDS)
                dead = [peer for peer, process in enumerate(self._processes) if process.poll() is not None]
                self.stop(self._death(dead[0]) if dead else _raised(rank, reply))
                return
            if len(call.replies) == len(call.ranks):
                self._finish(call)
            if not self.failure:
                self._awaited[rank].popleft()

    def _finish(self, call: _Call) -> None:
        failed = [rank for rank in call.ranks if isinstance(call.replies[rank], Failure)]
        if not failed:
            call.results.set_result([call.replies[rank] for rank in call.ranks])
        elif failed == call.ranks:
            failure = call.replies[failed[0]]
            call.results.set_exception(failure.refusal or _raised(failed[0], failure))
        else:  # The workers no longer hold the same things.
            self.stop(_raised(failed[0], call.replies[failed[0]]))

    def _death(self, rank: int) -> WorkerError:
        process = self._processes[rank]
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout=2)
        if process.returncode == -9:
            how = "was killed, most likely by the system for lack of memory; free some, or use fewer ranks"
        else:
            how = f"ended with status {process.returncode}; see what it printed to standard error"
        return WorkerError(f"The worker of rank {rank} {how}.", rank)


def _raised(rank: int, failure: Failure) -> WorkerError:
    return WorkerError(f"The worker of rank {rank} raised {failure.cause}", rank, failure.traceback)


def _environment(ranks: int) -> dict[str, str]:
    """The caller's environment, with a share of its threads, and with the ranks' sockets on loopback."""
    launchers = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    environment = {name: value for name, value in os.environ.items() if name not in launchers}
    threads = str(max(1, torch.get_num_threads() // ranks))
    return {**loopback_variables(), **environment, "OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
