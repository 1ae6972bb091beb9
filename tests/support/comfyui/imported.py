import sys


def has_imported(worker, name):
    return name in sys.modules
