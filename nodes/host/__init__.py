"""What runs only in ComfyUI's own process."""
