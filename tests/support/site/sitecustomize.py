"""Puts every Python process that the tests start under the checker of NCCL's rules, and speeds it up."""

import functools
import gc
import importlib.util
import os
import runpy
import sys
from pathlib import Path

SUPPORT = Path(__file__).parents[1]


class AfterImport:
    """Calls `then` once a module has been imported, so that processes start as they would without it."""

    def __init__(self, name, then):
        self.name, self.then, self.is_searching = name, then, False

    def find_spec(self, name, path=None, target=None):
        """It stays until the module is executed: torch and ComfyUI look for some before importing them."""
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        spec = importlib.util.find_spec(name)
        self.is_searching = False
        execute = spec.loader.exec_module

        def execute_and_call(module):
            sys.meta_path.remove(self)
            execute(module)
            self.then()

        spec.loader.exec_module = execute_and_call
        return spec


def install_checker():
    if not sys.modules["torch"].distributed.is_available():
        return
    runpy.run_path(str(SUPPORT / "nccl_rules.py"))["install"](os.environ["NCCL_RULES_TRACES"])
    if fault := os.environ.get("BROKEN_LINK"):
        runpy.run_path(str(SUPPORT / "broken_link.py"))["install"](fault)


@functools.cache
def freeze_once():
    """A second time would freeze a running ComfyUI's caches, and they would keep their models for ever."""
    gc.freeze()


if "windows" in (simulated := os.environ.get("SIMULATE", "").split()):
    WINDOWS = runpy.run_path(str(SUPPORT / "windows.py"))
    WINDOWS["install"](simulated, lambda *hook: sys.meta_path.insert(0, AfterImport(*hook)))

if "rounding" in simulated:
    sys.meta_path.insert(0, AfterImport("comfy.sd", lambda: importlib.import_module("support.rounding")))

if "no-fp8-matmul" in simulated:

    def without_fp8_matmul():
        sys.modules["comfy.model_management"].supports_fp8_compute = lambda *_: False

    sys.meta_path.insert(0, AfterImport("comfy.model_management", without_fp8_matmul))

if "UNPICKLED" in os.environ:  # A file that gets the module of each class that this process unpickles.

    def note_unpickling(event, arguments):
        if event == "pickle.find_class":
            with Path(os.environ["UNPICKLED"]).open("a") as log:
                print(arguments[0], file=log)

    sys.addaudithook(note_unpickling)

if "NCCL_RULES_TRACES" in os.environ:
    sys.meta_path.insert(0, AfterImport("torch", install_checker))
    # A collection that walks the libraries' objects is slow, and a worker makes one for each closed model.
    gc.set_threshold(200_000)
    for module in ("wan_sp.models.registry", "comfy.sd"):
        sys.meta_path.insert(0, AfterImport(module, freeze_once))
