"""Image-to-video, for `custom_pipeline`."""

from wan_sp.pipelines.wan import WanSPImageToVideoPipeline

__all__ = ["WanSPImageToVideoPipeline"]
