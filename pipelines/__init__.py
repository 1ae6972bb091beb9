"""Wan over ranks. Knows Wan and diffusers; knows nothing of ComfyUI."""
