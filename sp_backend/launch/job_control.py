"""Pass Ctrl-Z and `fg` on to the ranks. torchrun starts each in its own session, out of the shell's reach."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

import psutil


@contextlib.contextmanager
def forward_ctrl_z() -> Iterator[None]:
    """Within a `with` block, stop and resume this process's descendants along with it."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGTSTP) != signal.SIG_DFL:
        yield
        return

    def pause(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            _for_descendants(psutil.Process.suspend)
            signal.raise_signal(number)  # It returns at `fg` or `bg`.
        finally:
            signal.signal(number, pause)
            resume_descendants()

    signal.signal(signal.SIGTSTP, pause)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)


def resume_descendants() -> None:
    if sys.platform != "win32":
        _for_descendants(psutil.Process.resume)


def _for_descendants(act: Callable[[psutil.Process], None]) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            act(process)
