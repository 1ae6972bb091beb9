"""Text-to-video, for `custom_pipeline`."""

from wan_sp.pipelines.wan import WanSPPipeline

__all__ = ["WanSPPipeline"]
