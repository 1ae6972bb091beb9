"""Ranks, and what passes between them. Knows torch; knows nothing of Wan, diffusers or ComfyUI."""
