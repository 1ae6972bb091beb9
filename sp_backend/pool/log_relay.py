"""Pass the workers' log records to the caller's logging, whose levels and handlers decide what is shown."""

import json
import logging
from collections import Counter
from collections.abc import Callable
from logging.handlers import QueueHandler
from types import SimpleNamespace

_REMEMBERED = 256


def send_records(send: Callable[[bytes], None]) -> None:
    """In a worker, give `send` each record from level INFO up."""

    def put(record: logging.LogRecord) -> None:
        send(json.dumps(vars(record), default=str).encode())

    logging.root.addHandler(QueueHandler(SimpleNamespace(put_nowait=put)))
    logging.root.setLevel(logging.INFO)


class LogRelay:
    """Logs the records of a pool's workers. What several ranks say alike is logged once."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], Counter[int]] = {}  # By rank. The latest message is last.

    def receive(self, rank: int, message: bytes | bytearray) -> None:
        """Log a record, with the attribute `rank`."""
        record = logging.makeLogRecord(json.loads(message) | {"rank": rank})
        key = record.name, record.msg
        counts = self._counts[key] = self._counts.pop(key, Counter())
        is_news = counts[rank] == max(counts.values(), default=0)
        counts[rank] += 1
        if len(self._counts) > _REMEMBERED:
            del self._counts[next(iter(self._counts))]
        if is_news and (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
