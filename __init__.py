"""Make one Wan video on all of your GPUs, with Ulysses sequence parallelism.

The public names are imported on first use, so importing this package does not import torch.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wan_sp.models.transformer.parallelize import parallelize_transformer
    from wan_sp.models.vae.parallelize import parallelize_vae, stream_decode, stream_encode
    from wan_sp.pipelines.causal.pipeline import WanSPCausalPipeline
    from wan_sp.pipelines.custom import custom_pipeline
    from wan_sp.pipelines.wan import (
        WanSPAnimatePipeline,
        WanSPImageToVideoPipeline,
        WanSPPipeline,
        WanSPVACEPipeline,
        WanSPVideoToVideoPipeline,
    )
    from wan_sp.sp_backend.errors import WanSPError
    from wan_sp.sp_backend.gradients import reduce_gradients
    from wan_sp.sp_backend.mesh import init_mesh
    from wan_sp.tools.profiler.api import profile

__version__ = "0.1.0"

__all__ = [
    "WanSPAnimatePipeline",
    "WanSPCausalPipeline",
    "WanSPError",
    "WanSPImageToVideoPipeline",
    "WanSPPipeline",
    "WanSPVACEPipeline",
    "WanSPVideoToVideoPipeline",
    "custom_pipeline",
    "init_mesh",
    "parallelize_transformer",
    "parallelize_vae",
    "profile",
    "reduce_gradients",
    "stream_decode",
    "stream_encode",
]

_HOMES = {
    "WanSPError": "sp_backend.errors",
    **{name: "pipelines.wan" for name in __all__ if name.endswith("Pipeline")},
    "WanSPCausalPipeline": "pipelines.causal.pipeline",
    "custom_pipeline": "pipelines.custom",
    "init_mesh": "sp_backend.mesh",
    "parallelize_transformer": "models.transformer.parallelize",
    "parallelize_vae": "models.vae.parallelize",
    "profile": "tools.profiler.api",
    "reduce_gradients": "sp_backend.gradients",
    "stream_decode": "models.vae.parallelize",
    "stream_encode": "models.vae.parallelize",
}


WEB_DIRECTORY = "web"
"""Where ComfyUI finds the page's commands, and the nodes' help pages."""


def comfy_entrypoint() -> Any:
    """Return the ComfyUI extension.

    ComfyUI imports this folder under its path, so it is first registered as `wan_sp`, the name that our
    modules and the workers use.
    """
    if "wan_sp" not in sys.modules:
        spec = importlib.util.spec_from_file_location("wan_sp", __file__)
        assert spec is not None
        assert spec.loader is not None
        sys.modules["wan_sp"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["wan_sp"])
    here, loaded = (Path(str(file)).resolve().parent for file in (__file__, sys.modules["wan_sp"].__file__))
    if loaded != here:
        raise ImportError(f"Another copy of wan-sp is already loaded from {loaded}; remove that or {here}.")
    return importlib.import_module("wan_sp.nodes.host.extension").Extension()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wan_sp' has no attribute {name!r}")
    if not _HOMES[name].startswith("sp_backend"):  # It imports diffusers.
        importlib.import_module("wan_sp.models.optional_libraries").disable_broken_kernels()
    return getattr(importlib.import_module(f"wan_sp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
