"""Video-to-video, for `custom_pipeline`."""

from wan_sp.pipelines.wan import WanSPVideoToVideoPipeline

__all__ = ["WanSPVideoToVideoPipeline"]
