"""Follow the host memory of some processes. It needs Linux."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def growth_of(pids: Iterable[int]) -> Iterator[list[int]]:
    """Yield a list that fills with samples of how far the processes' summed PSS has grown."""
    processes, samples, is_done = [psutil.Process(pid) for pid in pids], [0], threading.Event()

    def total() -> int:
        return sum(process.memory_full_info().pss for process in processes)

    def watch(start: int) -> None:
        while not is_done.wait(0.02):
            samples.append(total() - start)

    (watcher := threading.Thread(target=watch, args=(total(),), daemon=True)).start()
    try:
        yield samples
    finally:
        is_done.set()
        watcher.join()
