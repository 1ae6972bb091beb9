"""What the commands print."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager


def say(line: str) -> None:
    print(line, flush=True)


@contextmanager
def stage(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    say(f"{name + ':':<19}{time.perf_counter() - start:7.1f} s")


@contextmanager
def quiet_imports() -> Iterator[None]:
    """Without the libraries' advice on optional packages, which we do not need."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
