"""Puts every Python process that the tests start under the checker of NCCL's rules."""

import gc
import importlib.util
import os
import runpy
import sys
from pathlib import Path


class AfterTorch:
    """Waits for torch to be imported, so that processes start as they would without the checker."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_check(module):
            execute(module)
            rules = runpy.run_path(str(Path(__file__).parents[1] / "nccl_rules.py"))
            rules["install"](os.environ["NCCL_RULES_TRACES"])
            if fault := os.environ.get("BROKEN_LINK"):
                runpy.run_path(str(Path(__file__).parents[1] / "broken_link.py"))["install"](fault)

        spec.loader.exec_module = execute_and_check
        return spec


if "NCCL_RULES_TRACES" in os.environ:
    gc.set_threshold(200_000)  # Frequent collections slow the imports, which are most of a start.
    sys.meta_path.insert(0, AfterTorch())
