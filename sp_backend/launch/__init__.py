"""Ranks that `wan-sp run` starts: their rendezvous, and their supervision on each node."""
