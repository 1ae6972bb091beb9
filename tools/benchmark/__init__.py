"""wan-sp against stock diffusers and its context parallelism, on the user's own devices.

case        what is timed: a model's size, a video, and random weights for them
contenders  the ways to do that work, as each rank sets them up
race        they take turns on a pool of ranks, and are checked against stock
table       the outcome as Markdown
"""
