"""A job that imports nothing itself."""

import sys

HAS_IMPORTED = f"{__name__}:has_imported"


def has_imported(worker, name):
    return name in sys.modules
