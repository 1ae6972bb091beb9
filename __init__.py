"""One Wan video on all of your GPUs. Names load on first use, so importing this costs nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wan_sp.pipelines.custom import custom_pipeline
    from wan_sp.pipelines.transformer.parallelize import parallelize_transformer
    from wan_sp.pipelines.vae.parallelize import parallelize_vae, stream_decode, stream_encode
    from wan_sp.pipelines.wan import WanSPImageToVideoPipeline, WanSPPipeline
    from wan_sp.sp_backend.errors import WanSPError
    from wan_sp.sp_backend.mesh import init_mesh

__version__ = "0.1.0"

__all__ = [
    "WanSPError",
    "WanSPImageToVideoPipeline",
    "WanSPPipeline",
    "custom_pipeline",
    "init_mesh",
    "parallelize_transformer",
    "parallelize_vae",
    "stream_decode",
    "stream_encode",
]

_HOMES = {
    "WanSPError": "sp_backend.errors",
    "WanSPImageToVideoPipeline": "pipelines.wan",
    "WanSPPipeline": "pipelines.wan",
    "custom_pipeline": "pipelines.custom",
    "init_mesh": "sp_backend.mesh",
    "parallelize_transformer": "pipelines.transformer.parallelize",
    "parallelize_vae": "pipelines.vae.parallelize",
    "stream_decode": "pipelines.vae.parallelize",
    "stream_encode": "pipelines.vae.parallelize",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wan_sp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"wan_sp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
