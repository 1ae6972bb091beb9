"""Connect a rank to each of its peers by two rings, and post messages on them."""

import math
import socket
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import permutations
from multiprocessing.connection import Client, Listener
from typing import Any

import torch
from torch import Tensor

from wan_sp.sp_backend.errors import WanSPError
from wan_sp.sp_backend.events import record_event
from wan_sp.sp_backend.shm import segment
from wan_sp.sp_backend.shm.ring import SLOTS, Message, RingEnd
from wan_sp.sp_backend.tempdir import ScratchDir

SLOT_BYTES = 2**22
"""Large, since each slot costs a turn at the GIL. Two ranks' rings still fit in Docker's default /dev/shm."""
_MAX_SLOTS = 3 * SLOTS
"""With more peers, the slots are halved until a rank's outgoing rings take no more than this many."""
_EXIT_SECONDS = 2.0


class NoSharedMemoryError(WanSPError):
    """Raised on every rank of a group that cannot have rings."""


class SeveralHostsError(NoSharedMemoryError):
    pass


class Rings:
    """This rank's ends of a group's rings. Peers are named by their place in the group."""

    def __init__(
        self,
        ranks: Sequence[int],
        rank: int,
        device: torch.device,
        all_gather: Callable[[Any], list[Any]],
        timeout: float,
    ) -> None:
        """Connect. Every rank must call this. `timeout` is the longest wait for a message, in seconds."""
        self._device, self._timeout = device, timeout
        self._ends: dict[tuple[int, bool], RingEnd] = {}
        self.close = weakref.finalize(self, _close, self._ends)
        """Hang up on the peers, and free the rings."""

        def agreed(step: Callable[[], Any]) -> list[Any]:
            """Return every rank's result of a step, or raise on all if it failed on any."""
            try:
                own = step(), ""
            except OSError as error:
                own = None, error.strerror or str(error) or type(error).__name__
            results, failures = zip(*all_gather(own), strict=True)
            if failure := next(filter(None, failures), None):
                raise NoSharedMemoryError(failure)
            return list(results)

        if len(set(all_gather(socket.gethostname()))) > 1:
            raise SeveralHostsError("the ranks are on several hosts")
        peers = [peer for peer in range(len(ranks)) if peer != rank]
        size = SLOTS * (SLOT_BYTES >> (math.ceil(len(peers) * SLOTS / _MAX_SLOTS) - 1).bit_length())
        segments, listeners, clients = {}, {}, {}
        with ExitStack() as stack:

            def listen() -> dict[int, Any]:
                # Only this user can reach a socket in the folder. Windows has named pipes instead.
                folder = None
                if not segment.is_windows():
                    folder = stack.enter_context(ScratchDir(segment.shared_folder(), "wan-sp-"))
                for peer in peers:
                    listeners[peer] = stack.enter_context(
                        Listener(str(folder / str(peer)) if folder else None)
                    )
                    segments[peer] = stack.enter_context(closing(segment.Segment(size)))
                return {peer: listener.address for peer, listener in listeners.items()}

            # Each listener has one client, which connects before it is accepted. So no step can block.
            addresses = agreed(listen)
            agreed(lambda: clients.update({peer: Client(addresses[peer][rank]) for peer in peers}))
            accepted = {peer: listener.accept() for peer, listener in listeners.items()}
            for sender, receiver in permutations(range(len(ranks)), 2):
                if rank == sender:
                    ring = segments[receiver].share(clients[receiver])
                    end = RingEnd(ring, clients[receiver], device, ranks[receiver], is_sender=True)
                    self._ends[receiver, True] = end
                elif rank == receiver:
                    ring = segment.attach(accepted[sender], size)
                    end = RingEnd(ring, accepted[sender], device, ranks[sender], is_sender=False)
                    self._ends[sender, False] = end
        all_gather(None)  # Windows drops a section that its maker leaves before the peer has opened it.

    def start(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> list[Message]:
        """Post flat tensors for some peers, and from some. The copies follow the current stream's work."""
        posted = record_event(self._device)
        return [
            self._ends[peer, is_sender].post(Message(flat.detach().view(torch.uint8), posted, self._timeout))
            for is_sender, flats in ((True, send), (False, receive))
            for peer, flat in flats.items()
            if flat.numel()
        ]


def _close(ends: Mapping[Any, RingEnd]) -> None:
    for end in ends.values():
        end.close()
    for end in ends.values():
        end.join(_EXIT_SECONDS)
