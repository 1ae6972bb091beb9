"""VACE, for `custom_pipeline`."""

from wan_sp.pipelines.wan import WanSPVACEPipeline

__all__ = ["WanSPVACEPipeline"]
