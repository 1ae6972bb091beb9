"""The diffusers pipelines. Nothing here imports ComfyUI."""
