"""Ranks that a launcher starts: their rendezvous, and their supervision on each node by `wan-sp run`."""
