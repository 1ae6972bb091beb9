"""Models that live in a pool, and the weightless stand-ins that call them.

proxy     what all stand-ins do: forward a stock method, or refuse it by name
transformer  the transformer's stand-in, whose forward returns at once
caching      a step cache whose context and callbacks are the caller's
vae          the VAE's stand-in
patches      LoRAs that the caller holds as tensors, and changes often
handover     getting a model that the caller holds into the workers
jobs         the workers' side
"""
