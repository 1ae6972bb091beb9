"""Device memory: evicting models to make space, and prefetching weights block by block."""
