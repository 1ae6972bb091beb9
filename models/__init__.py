"""Wan's models on ranks: the transformer, the VAE, and the files that hold their weights."""
