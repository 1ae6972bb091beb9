"""Run a function of a test file on long-lived ranks."""

import functools
import inspect
import runpy

from wan_sp.sp_backend.pool.pool import Pool, RemoteHandle
from wan_sp.sp_backend.pool.worker import nothing

DEGREES = (1, 2, 3, 4, 8)
TIMEOUT = 240


def spin(worker):
    while True:
        pass


def execute(worker, source):
    exec(source, {})


@functools.cache
def _functions(file):
    return runpy.run_path(file)


def _call(worker, file, name, whole_worker, *args):
    return _functions(file)[name](worker if whole_worker else worker.mesh, *args)


def job(function, whole_worker=True):
    """The arguments of `Pool.submit` that run a function of a test file, which workers cannot import."""
    return _call, inspect.getfile(inspect.unwrap(function)), function.__name__, whole_worker


class Ranks:
    """A pool that stays up. The pipelines under test share it, as they would any other."""

    def __init__(self, devices):
        self.pool = Pool.shared(devices)
        self.degree = len(devices)
        self._anchor = RemoteHandle(self.pool, nothing)

    def run(self, function, *args):
        """`function(mesh, *args)` on each rank."""
        return self.pool.submit(*job(function, whole_worker=False), *args).result(TIMEOUT)
