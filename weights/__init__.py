"""Weight files, and the placement of weights on the ranks. It knows neither diffusers nor ComfyUI."""

PLACEMENTS = ("replicate", "shard", "offload")
"""Fastest first. It stands here because `wan-sp --help` reads it without importing torch."""
