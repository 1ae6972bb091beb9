"""Every private name of ComfyUI's that wan-sp uses."""
