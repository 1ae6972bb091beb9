"""Image-to-video, for `custom_pipeline`."""

from wan_sp import WanSPImageToVideoPipeline

__all__ = ["WanSPImageToVideoPipeline"]
