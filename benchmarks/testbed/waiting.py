"""Wait for something that another process does."""

import time


def eventually(condition, seconds=120):
    """Wait until `condition()` holds, and return it. The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
