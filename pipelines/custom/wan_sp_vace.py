"""VACE, for `custom_pipeline`."""

from wan_sp import WanSPVACEPipeline

__all__ = ["WanSPVACEPipeline"]
