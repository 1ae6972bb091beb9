"""The published Wan transformers, which `catalog` defines."""

from wan_sp.models.catalog import SIZES, Size

__all__ = ["SIZES", "Size"]
