"""Watch, hold up and delay the thread that brings weights from host memory."""

import random
import threading
import time

from wan_sp.weights import upload


def threads():
    return [x for x in threading.enumerate() if x.name.startswith(upload.THREAD_NAME)]


def join():
    """Wait for the threads that end by themselves."""
    for thread in threads():
        thread.join(60)
    assert threads() == []


def delay(patch, seed, piece_bytes=2**10):
    """Have the thread take its time over some pieces, which are so small that the ring goes round."""
    copy, chance = upload._Ring._copy, random.Random(seed)

    def delayed(*args):
        if chance.random() < 0.05:
            time.sleep(chance.random() * 0.003)
        copy(*args)

    patch.setattr(upload, "PIECE_BYTES", piece_bytes)
    patch.setattr(upload._Ring, "_copy", delayed)


class Gate:
    """Counts the blocks and bytes that are read. Blocks beyond the first `after` wait until it is opened."""

    def __init__(self, patch, after=None):
        self.passed, self.passed_when_opened, self._opened = 0, None, threading.Event()
        self.bytes, read = 0, upload._Ring.upload

        def gated(ring, copies, event):
            if self.passed == after:
                assert self._opened.wait(60), "The forward waits for a block that it does not need yet."
            self.passed += 1
            self.bytes += sum(x.nbytes for x, _ in copies)
            return read(ring, copies, event)

        patch.setattr(upload._Ring, "upload", gated)

    def open(self, *_):
        if not self._opened.is_set():
            self.passed_when_opened = self.passed
            self._opened.set()
