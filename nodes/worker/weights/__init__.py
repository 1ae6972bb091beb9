"""The weights of ComfyUI's model on one rank."""
