"""One set of workers, from their start to their first failure.

A process group cannot be trusted or restarted once a rank has failed, so the first failure ends
every worker and every call in flight. Each worker answers its calls in order.

One thread does all of this, and others only queue commands for it. So there is no lock, and no Ctrl-C
can come between one rank's getting a job and the next one's.
"""

import contextlib
import itertools
import logging
import math
import os
import pickle
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import InvalidStateError, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from wan_sp.sp_backend.errors import Symptom, WanSPError, WorkerError
from wan_sp.sp_backend.health.watchdog import TICK_SECONDS, Watchdog
from wan_sp.sp_backend.pool import channel, worker
from wan_sp.sp_backend.pool.channel import Buffer
from wan_sp.sp_backend.pool.future import CallFuture
from wan_sp.sp_backend.pool.log_relay import LogRelay
from wan_sp.sp_backend.pool.nccl_fallbacks import NcclFallback, fallback_for
from wan_sp.sp_backend.pool.process import Process, environment_for
from wan_sp.sp_backend.pool.serialization import pack, unpack
from wan_sp.sp_backend.pool.worker import Cancelled, Failure, Header

logger = logging.getLogger(__name__)

Jobs = Mapping[int, Sequence[Buffer]]
"""A packed job for each of some ranks."""

_LINK_CHECK_SECONDS = 60.0
_LINK_CHECK_SHARE = 0.2
"""The link check may take this share of a raised timeout, since the first transfers also connect."""
_EXIT_SECONDS = 2.0
_DEATH_NOTICE_SECONDS = 0.2
"""How long a death may take to show, after a peer has reported the lost connection."""


@dataclass(eq=False)
class _Call:
    header: Header
    ranks: list[int]
    results: CallFuture
    replies: dict[int, Any] = field(default_factory=dict)
    pickles: Sequence[Buffer] = ()
    """Kept for their shared tensors, which a worker may open even after the caller has given up."""


class WorkerGroup:
    def __init__(
        self, devices: Sequence[torch.device], scratch: Path, fallbacks: list[NcclFallback], timeout: float
    ) -> None:
        """Start the workers.

        `fallbacks` apply from the start, and any more that prove necessary are added.
        """
        self.failure: WanSPError | None = None
        self.timeout = timeout
        self._devices, self._scratch, self._fallbacks = devices, scratch, fallbacks
        self._owner = os.getpid()
        self._numbers = itertools.count()
        self._commands = queue.SimpleQueue[Callable[[], None]]()
        self._open: set[CallFuture] = set()

        # For its own thread alone.
        self._processes: list[Process] = []
        self._store = Path()
        self._awaited = [deque[_Call]() for _ in devices]
        self._pending_pings = [deque[_Call]() for _ in devices]
        self._early: list[tuple[_Call, Jobs]] | None = []  # The calls that wait for the start.
        self._watchdog = Watchdog()
        self._logs = LogRelay()
        self._next_tick = time.monotonic() + TICK_SECONDS

        spawned = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(spawned,), daemon=True)
        try:
            self._thread.start()
            spawned.wait()
        except BaseException:
            self._commands.put(_close)
            raise

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def submit(self, header: Header, jobs: Jobs) -> CallFuture:
        """Send each of these ranks its job, without waiting."""
        header = header._replace(number=next(self._numbers))
        results = CallFuture(partial(self.cancel_calls, lambda other: other.number == header.number))
        call = _Call(header, sorted(jobs), results, pickles=[job[0] for job in jobs.values()])
        return self._enqueue(partial(self._send, call, jobs), results)

    def cancel_calls(self, is_meant: Callable[[Header], bool]) -> None:
        """Have these calls end as soon as they can."""
        if not self.failure:
            self._commands.put(partial(self._cancel, is_meant))

    def health_check(self) -> None:
        """Wait until each worker has answered a ping, or the group has failed. Busy workers answer too."""
        results = CallFuture()
        self._enqueue(partial(self._ping, _Call(Header(), list(range(len(self._devices))), results)), results)
        if wait([results], 0.1).not_done:
            with contextlib.suppress(WorkerError):
                results.result()

    def stop(self) -> None:
        """End the workers, and fail the calls in flight."""
        self._commands.put(_close)
        if self._thread is not threading.current_thread():  # The collector may call this in any.
            self._thread.join(2 * _EXIT_SECONDS + 1)

    def _enqueue(self, command: Callable[[], None], results: CallFuture) -> CallFuture:
        if os.getpid() != self._owner:
            raise WanSPError("A fork cannot use its parent's workers; use the 'spawn' start method.")
        self._open.add(results)
        results.add_done_callback(self._open.discard)
        if self.failure:
            self._fail_open_calls()
        else:
            self._commands.put(command)
        return results

    def _fail_open_calls(self) -> None:
        for results in self._open.copy():
            with contextlib.suppress(InvalidStateError):  # Another thread was quicker.
                results.set_exception(self.failure)

    # Its own thread.

    def _run(self, spawned: threading.Event) -> None:
        try:
            try:
                self._spawn()
            finally:
                spawned.set()
            self._start()
            while True:
                self._step()
        except WanSPError as error:
            failure = error.with_traceback(None)
        except Exception as error:  # noqa: BLE001 - or the callers would wait for ever
            failure = WorkerError(f"The workers could not be run: {error!r}")
            failure.__cause__ = error
        self._kill()
        self._early, self.failure = None, failure
        self._fail_open_calls()

    def _spawn(self) -> None:
        environment = environment_for(len(self._devices)) | {each.variable: "1" for each in self._fallbacks}
        self._processes, self._watchdog = [], Watchdog()
        self._store = self._scratch / f"store-{uuid.uuid4().hex}"
        for rank, device in enumerate(self._devices):
            self._processes.append(Process(rank, device, self._scratch, environment, self._deliver))

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()
        give_up = time.monotonic() + _EXIT_SECONDS
        for process in self._processes:
            process.wait(max(0.0, give_up - time.monotonic()))
        for calls in (*self._awaited, *self._pending_pings):
            calls.clear()
        with contextlib.suppress(OSError):
            self._store.unlink()

    def _start(self) -> None:
        size = len(self._devices)
        while True:
            self._run_own(worker.init_device, [(size, device) for device in self._devices], math.inf)
            try:
                arguments = [(str(self._store), rank, size) for rank in range(size)]
                self._run_own(worker.join, arguments, self.timeout)  # NCCL can be slow to start.
                seconds = min(self.timeout, max(_LINK_CHECK_SECONDS, _LINK_CHECK_SHARE * self.timeout))
                self._run_own(worker.check_groups, [()] * size, seconds)
                break
            except WorkerError as error:
                if not (fallback := fallback_for(error, self._fallbacks)):
                    raise
                cause = error.summary.partition(";")[0].partition("\n")[0].rstrip(".")
                logger.warning("%s. wan-sp is starting them again with %s.", cause, fallback.notice)
                self._fallbacks.append(fallback)
                self._kill()
                self._spawn()
        early, self._early = self._early or [], None
        for call, jobs in early:
            self._send(call, jobs)

    def _run_own(self, job: Callable[..., None], args_by_rank: Sequence[Any], seconds: float) -> None:
        call = _Call(Header(number=-1), list(range(len(args_by_rank))), CallFuture())
        self._post(call, {rank: pack((job, args)) for rank, args in enumerate(args_by_rank)})
        waited = 0.0
        while not call.results.done():
            waited += TICK_SECONDS * self._step()
            if waited > seconds:
                raise WorkerError(
                    f"The workers did not reach each other in {seconds:g} s; "
                    "see the page on troubleshooting, or use sp_degree=1.",
                    traceback=self._watchdog.stack_report(call.ranks),
                    symptoms=[Symptom.PEER_TO_PEER],
                )

    def _step(self) -> bool:
        """Run one queued command, or else tick the watchdog. Return whether it ticked."""
        with contextlib.suppress(queue.Empty):
            if (seconds := self._next_tick - time.monotonic()) > 0:
                self._commands.get(timeout=seconds)()
                return False
        self._next_tick = time.monotonic() + TICK_SECONDS
        busy = [x for x in self._processes if self._awaited[x.rank] or self._pending_pings[x.rank]]
        for process in self._processes:
            if process in busy:
                process.send(channel.HEARTBEAT)
            else:
                self._watchdog.heartbeats.pop(process.rank, None)
            if process.has_ended:  # A child of its own may be holding its pipe open.
                self._raise_worker_died(process)
        if not busy:
            self._watchdog.note_progress()
        self._watchdog.tick(dict(enumerate(self.pids)), self.timeout)
        return True

    def _send(self, call: _Call, jobs: Jobs) -> None:
        if self._early is None:
            self._post(call, jobs)
        else:
            self._early.append((call, jobs))

    def _post(self, call: _Call, jobs: Jobs) -> None:
        for rank, job in jobs.items():
            self._awaited[rank].append(call)
            self._processes[rank].send(channel.CALL, pickle.dumps(call.header), *job)

    def _cancel(self, is_meant: Callable[[Header], bool]) -> None:
        for entry in [x for x in self._early or () if is_meant(x[0].header) and not x[0].header.local]:
            assert self._early is not None
            self._early.remove(entry)
            entry[0].results.set_exception(_cancelled_error())
        for process, calls in zip(self._processes, self._awaited, strict=True):
            for call in calls:
                if is_meant(call.header):
                    process.send(channel.CANCEL, str(call.header.number).encode())

    def _ping(self, ping: _Call) -> None:
        if self._early is not None:  # A death at the start is a failure of whatever waits for it.
            ping.results.set_result([])
            return
        for process, pings in zip(self._processes, self._pending_pings, strict=True):
            pings.append(ping)
            process.send(channel.PING)

    def _deliver(self, process: Process, message: Sequence[bytearray]) -> None:
        """Queue a worker's message. This runs in the thread that reads its pipe."""
        if not self.failure:
            self._commands.put(partial(self._receive, process, message))

    def _receive(self, process: Process, message: Sequence[bytearray]) -> None:
        if process not in self._processes:  # It is of an earlier attempt.
            return
        if not message:
            self._raise_worker_died(process)
        elif message[0] == channel.HEARTBEAT:
            self._watchdog.heartbeats[process.rank] = heartbeat = unpack(message[1:])
            if heartbeat.moved:
                self._watchdog.note_progress()
        elif message[0] == channel.LOG:
            self._logs.receive(process.rank, message[1])
        elif message[0] == channel.PING:
            ping = self._pending_pings[process.rank].popleft()
            ping.replies[process.rank] = None
            self._finish_if_answered(ping)
        else:
            self._watchdog.note_progress()
            self._accept(process.rank, unpack(message[1:]))

    def _accept(self, rank: int, reply: Any) -> None:
        call = self._awaited[rank].popleft()
        call.replies[rank] = reply
        if isinstance(reply, Failure) and not call.header.local:
            time.sleep(_DEATH_NOTICE_SECONDS)
            for process in self._processes:
                if process.has_ended:
                    self._raise_worker_died(process)
            raise _raised(rank, reply)
        self._finish_if_answered(call)

    def _finish_if_answered(self, call: _Call) -> None:
        if len(call.replies) < len(call.ranks):
            return
        replies = [call.replies[rank] for rank in call.ranks]
        failed = [rank for rank in call.ranks if isinstance(call.replies[rank], Failure)]
        if isinstance(replies[0], Cancelled):
            call.results.set_exception(_cancelled_error())
        elif not failed:
            call.results.set_result(replies)
        elif failed == call.ranks:
            call.results.set_exception(replies[0].refusal or _raised(failed[0], replies[0]))
        else:  # The workers no longer hold the same things.
            raise _raised(failed[0], call.replies[failed[0]])

    def _raise_worker_died(self, process: Process) -> NoReturn:
        was_seen = process.rank in self._watchdog.heartbeats
        raise process.exit_error(self._watchdog.stack_report([]) if was_seen else "")


def _close() -> NoReturn:
    raise WanSPError("The workers were closed while a call was in flight.")


def _cancelled_error() -> WanSPError:
    return WanSPError("This call was interrupted, and has no result; make it again.")


def _raised(rank: int, failure: Failure) -> WorkerError:
    return WorkerError(
        f"The worker of rank {rank} raised {failure.cause}",
        rank,
        failure.traceback,
        error_types=failure.error_types,
        symptoms=failure.symptoms,
    )
