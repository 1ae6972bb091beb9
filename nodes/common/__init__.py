"""What runs both in ComfyUI's process and in the workers."""
