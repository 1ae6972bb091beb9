"""`wan-sp benchmark`: wan-sp against stock diffusers and its context parallelism, on the user's devices.

case      what is timed: a model's size, a video, and random weights for them
variants  the ways to do that work, as each rank sets them up
runner    times them in turn on a pool of ranks, and checks them against stock
table     the outcome as Markdown
"""
