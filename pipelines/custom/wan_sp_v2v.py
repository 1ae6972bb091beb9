"""Video-to-video, for `custom_pipeline`."""

from wan_sp import WanSPVideoToVideoPipeline

__all__ = ["WanSPVideoToVideoPipeline"]
