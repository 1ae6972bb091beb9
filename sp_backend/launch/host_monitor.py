"""Monitor the other hosts' launchers, so that a run ends on every host, for one stated cause.

Each sends heartbeats to the store of the first host. That host checks them, and is the last to leave.
"""

import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from wan_sp.sp_backend.health.watchdog import read_timeout
from wan_sp.sp_backend.launch.rendezvous import Rendezvous
from wan_sp.sp_backend.launch.supervisor import ExitReason, kill_ranks

_BEAT_SECONDS = 0.25
_PATIENCE_SECONDS = 5.0
"""How long to wait for a better cause, for the others to read it, and for torchrun to return."""


class HostMonitor:
    def __init__(self, rendezvous: Rendezvous, first: str, abort: Callable[[str], None]) -> None:
        """Start monitoring. `abort` gets the failure, in another thread, if torchrun hangs on a lost host."""
        self._rendezvous, self._first, self._abort = rendezvous, first, abort
        self._name = rendezvous.name_of(rendezvous.number)
        self._longest_silence = max(_PATIENCE_SECONDS, read_timeout() / 10)
        self._failure = self._proposal = ""
        self._is_done = False
        self._unanswered = 0.0  # Both are counted in beats, which leaves out a pause of this process.
        self._beats: dict[int, tuple[int, float]] = {}  # Each host's latest, and its silence since.
        self._has_failed, self._is_leaving = threading.Event(), threading.Event()
        # A call to a store that is out of reach never returns, so another thread times it.
        self._talker = threading.Thread(target=self._talk, daemon=True)
        self._talker.start()
        threading.Thread(target=self._enforce, daemon=True).start()

    def leave(self, reason: ExitReason) -> ExitReason:
        """Report how the run ended here, and return how it ended as a whole."""
        self._is_leaving.set()
        if reason.cause:
            self._has_failed.wait(_PATIENCE_SECONDS * reason.is_secondary)
            self._proposal = self._proposal or f"On {self._name}: {reason.cause}"
        self._is_done = True
        while self._talker.is_alive() and not self._has_failed.is_set():
            self._talker.join(_BEAT_SECONDS)
        self._talker.join(_PATIENCE_SECONDS if self._unanswered < _PATIENCE_SECONDS else 0)
        cause = self._failure or self._proposal
        return ExitReason(cause, reason.status or int(bool(cause)))

    def _set_failure(self, failure: str) -> None:
        self._failure = self._failure or failure
        self._has_failed.set()

    def _talk(self) -> None:
        store, number = self._rendezvous.store, self._rendezvous.number
        try:
            while True:
                is_done = self._is_done
                if self._proposal:
                    store.compare_set("failure", "", self._proposal)
                if store.check(["failure"]):
                    self._set_failure(store.get("failure").decode())
                store.add(f"beats/{number}", 1)
                self._unanswered = 0.0
                are_others_here = self._rendezvous.is_first and self._listen()
                if not are_others_here and (self._failure or (is_done and not self._proposal)):
                    store.add(f"left/{number}", 1)
                    return
                time.sleep(_BEAT_SECONDS)
        except dist.DistError:
            if not self._is_done:
                self._set_failure(
                    f"The run has gone from the first host, {self._first}; see what it printed."
                )

    def _listen(self) -> bool:
        """Check the other hosts' heartbeats, and return whether any is still there."""
        store, are_here = self._rendezvous.store, False
        for number in range(1, store.add("count", 0) + 1):
            if number == self._rendezvous.number or store.check([f"left/{number}"]):
                continue
            beat, (before, silence) = store.add(f"beats/{number}", 0), self._beats.get(number, (0, 0.0))
            silence = silence + _BEAT_SECONDS if beat == before else 0.0
            self._beats[number] = beat, silence
            if silence < self._longest_silence:
                are_here = True
            elif not self._proposal:
                self._proposal = self._lost(f"The host {self._rendezvous.name_of(number)}")
        return are_here

    def _enforce(self) -> None:
        while not self._has_failed.wait(_BEAT_SECONDS):
            if not self._talker.is_alive() and self._is_done:
                return
            self._unanswered += _BEAT_SECONDS
            if self._unanswered > self._longest_silence:
                self._set_failure(self._lost(f"The first host, {self._first},"))
        kill_ranks()
        if not self._is_leaving.wait(_PATIENCE_SECONDS):
            self._abort(self._failure)

    def _lost(self, host: str) -> str:
        return (
            f"{host} has not answered for {self._longest_silence:g} s, so the run was ended; "
            "check that host and the network."
        )
