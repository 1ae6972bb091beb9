"""The Wan VAE over ranks.

A clip is cut into *rounds*. In a round each rank runs the stock layers on one *piece*: a latent
frame, or a band of its rows. One driver serves ranks and pools alike; they differ only in how a
round reaches the ranks.

geometry     what the layers imply: frame rates, sizes, receptive fields
schedule     pure arithmetic: the pieces of each round, for each split
runner       one rank's side: runs a piece, and exchanges what its convolutions need
cpu_conv     convolutions on a CPU, with weights that are laid out once
stream       the driver: takes chunks of a clip, and yields the result as it comes
coder        `encode` and `decode` on top of streams, with tiling and progress
parallelize  the public functions

Videos are (batch, channels, frames, rows, columns).
"""
