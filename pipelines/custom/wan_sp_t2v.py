"""Text-to-video, for `custom_pipeline`."""

from wan_sp import WanSPPipeline

__all__ = ["WanSPPipeline"]
