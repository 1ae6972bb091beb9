"""The modes of files."""

import contextlib
import os


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def mode(file):
    return file.stat().st_mode & 0o777
