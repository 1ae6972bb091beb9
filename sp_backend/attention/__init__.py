"""Ulysses sequence-parallel attention, with its masks, KV cache and message formats."""
