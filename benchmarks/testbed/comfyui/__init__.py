"""A real ComfyUI server, and what it needs to run without real weights."""
