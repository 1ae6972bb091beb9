"""Calls from several threads take turns at what they share: a scheduler holds the state of one run."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch.utils.weak import WeakIdKeyDictionary

_locks = WeakIdKeyDictionary()  # Not on the objects, which could then no longer be copied.
_making = threading.Lock()


@contextmanager
def turn_at(shared: Iterable[object]) -> Iterator[None]:
    with ExitStack() as held:
        for each in sorted((x for x in shared if x is not None), key=id):  # In one order, or they deadlock.
            with _making:
                lock = _locks.setdefault(each, threading.RLock())
            held.enter_context(lock)
        yield
