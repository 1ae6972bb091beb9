"""A dataset's files: captions, tables and clips, and their encoding into latents."""
