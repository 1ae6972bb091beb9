"""Animate, for `custom_pipeline`."""

from wan_sp import WanSPAnimatePipeline

__all__ = ["WanSPAnimatePipeline"]
