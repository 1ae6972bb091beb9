"""Heartbeats: what a rank's main thread is doing, sampled from another thread at no cost to it."""

import contextlib
import sys
import threading
import time
import traceback
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import psutil

_TORCH_COLLECTIVES = "torch.distributed.distributed_c10d"
_PLUMBING = ("/torch/nn/modules/module.py", "/torch/_dynamo/", "/torch/distributed/", "/contextlib.py")
_PLACES_SHOWN = 7
_BUSY_CHILDREN_SECONDS = 0.05  # CPU time between two samples. Idle ones use a little too.


class Heartbeat(NamedTuple):
    """One sample of a rank's main thread."""

    moved: bool
    """Whether it has done anything since the heartbeat before."""
    waits: bool
    """Whether it waits for other ranks, or for its GPU, which may be waiting for them."""
    where: str


def waits_for_peers(frame: FrameType) -> bool:
    """Whether `frame` runs code that communicates with other ranks.

    That is torch.distributed's collectives, and any module that sets `__waits_for_peers__ = True`. The
    marker is on the module because torch.compile replaces a function's code object but keeps its globals.
    """
    module = frame.f_globals
    return bool(module.get("__waits_for_peers__")) or module.get("__name__") == _TORCH_COLLECTIVES


def _was_seen(frame: FrameType) -> bool:
    """Whether an earlier sample met this very call. It is marked, as holding it would hold its tensors."""
    was_seen, frame.f_trace_lines = not frame.f_trace_lines, False  # Only a debugger reads this.
    return was_seen


class StackSampler:
    """Takes heartbeats of this process's main thread."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._process = psutil.Process()
        self._stack: list[tuple[CodeType, int]] = []
        self._seconds = self._childrens_seconds = 0.0
        self._probe: threading.Thread | None = None
        self._was_behind = False

    def take(self) -> Heartbeat:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        frames = list(traceback.walk_stack(frame)) if frame else []
        stack = [(each.f_code, line) for each, line in frames]
        files = [Path(code.co_filename).as_posix() for code, _ in stack]
        exchanges = [each for each, _ in frames if waits_for_peers(each)]
        seconds = self._thread_seconds()
        is_elsewhere, has_run = stack != self._stack, seconds != self._seconds
        self._stack, self._seconds = stack, seconds

        # A thread that waits for its GPU spins, as may one within NCCL, so there a busy core shows nothing.
        if exchanges:
            is_elsewhere, has_run = not _was_seen(exchanges[0]), False
        is_behind = not is_elsewhere and self._is_gpu_behind()
        has_caught_up, self._was_behind = self._was_behind and not is_behind, is_behind
        moved = is_elsewhere or has_caught_up or (has_run and not is_behind) or self._have_children_run()

        is_exchanging = bool(exchanges)
        doing = "running" if moved else "waiting for its GPU" if is_behind else "asleep"
        places = [
            f"{code.co_name} ({Path(file).name}:{line})"
            for file, (code, line) in zip(files, stack, strict=True)
            if not any(part in file for part in _PLUMBING)
        ]
        doing = "waiting for other ranks" if is_exchanging else doing
        return Heartbeat(
            moved, is_exchanging or is_behind, f"{doing} in {' < '.join(places[:_PLACES_SHOWN])}"
        )

    def _thread_seconds(self) -> float:
        """Return the main thread's CPU time, or the process's where the system has none per thread."""
        with contextlib.suppress(psutil.Error):
            for thread in self._process.threads():
                if thread.id == threading.main_thread().native_id:
                    return thread.user_time + thread.system_time
        return time.process_time()

    def _have_children_run(self) -> bool:
        """Whether child processes have used CPU, as compilers do while this process sleeps."""
        before, self._childrens_seconds = self._childrens_seconds, 0.0
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                self._childrens_seconds += sum(child.cpu_times()[:2])
        return abs(self._childrens_seconds - before) > _BUSY_CHILDREN_SECONDS

    def _is_gpu_behind(self) -> bool:
        """Whether the GPU has yet to finish the work that it had at an earlier sample."""
        if self._probe and self._probe.is_alive():
            return True
        cuda = sys.modules.get("torch.cuda")  # It may be halfway through its import.
        if self._device != "cpu" and getattr(cuda, "is_initialized", bool)():
            self._probe = threading.Thread(target=self._wait_for_gpu, daemon=True)
            self._probe.start()
        return False

    def _wait_for_gpu(self) -> None:
        cuda = sys.modules["torch.cuda"]
        with contextlib.suppress(RuntimeError):  # The main thread meets the same fault, and reports it.
            cuda.set_device(self._device)
            cuda.default_stream().record_event(cuda.Event(blocking=True)).synchronize()
