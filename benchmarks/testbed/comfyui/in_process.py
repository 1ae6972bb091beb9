"""Importing this lets a test import ComfyUI, on the CPU, and this checkout as `wan_sp`."""

import importlib.util
import os
import sys

from testbed.comfyui.server import ROOT

sys.path.append(os.environ["COMFYUI_DIR"])
importlib.import_module("comfy.cli_args").args.cpu = True

_spec = importlib.util.spec_from_file_location("wan_sp", ROOT / "__init__.py")
sys.modules["wan_sp"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["wan_sp"])
