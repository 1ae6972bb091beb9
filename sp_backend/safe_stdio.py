"""Standard output and error that never raise, so that a failure to print costs no result."""

import contextlib
import errno
import io
import os
import sys
from typing import Any, TextIO


def protect_streams() -> None:
    """Make printing safe for the rest of this process's life. Call it before any file is opened."""
    # A closed descriptor would go to the next file that is opened, and native code would print into that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if not isinstance(sys.stderr, _SafeStream):
        sys.stderr = _SafeStream(sys.stderr)
    if not isinstance(sys.stdout, _SafeStream):
        sys.stdout = _SafeStream(sys.stdout, spare=sys.stderr)


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write failed because the reader has left, which Windows reports as an invalid argument."""
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


class _SafeStream:
    """Wraps a text stream. What cannot be written goes to `spare`, unless the reader has merely left."""

    def __init__(self, stream: TextIO | None, spare: Any = None) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: PTH123, SIM115
        self._spare, self._has_failed = spare, False
        if isinstance(self._stream, io.TextIOWrapper):
            self._stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if self._spare and not is_broken_pipe(error):
                if not self._has_failed:
                    self._spare.write(
                        f"wan-sp: standard output failed ({error.strerror}); it goes on here.\n"
                    )
                self._has_failed = True
                self._spare.write(text)
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
