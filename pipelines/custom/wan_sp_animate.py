"""Animate, for `custom_pipeline`."""

from wan_sp.pipelines.wan import WanSPAnimatePipeline

__all__ = ["WanSPAnimatePipeline"]
