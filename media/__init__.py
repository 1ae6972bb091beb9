"""Pictures and videos in files."""
