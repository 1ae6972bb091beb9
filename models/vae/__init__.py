"""The Wan VAE on several ranks.

A clip is processed in *rounds*. In a round each rank runs the stock layers on one *shard*: a latent frame, or
a *band* of its rows. The same code drives ranks and pools; they differ only in how a round reaches the ranks.

geometry       frame rates, sizes and receptive fields, read from the layers
schedule       the shards of each round, for each split
runner         one rank's side: runs a shard, and exchanges halos and convolution caches
cpu_conv       convolutions on a CPU, with weights that are packed once
static_frames  skips encoder work on frames that do not change
stream         takes chunks of a clip, and yields the output as it comes
codec          `encode` and `decode` on top of streams, with tiling and progress
latents        normalization between the VAE's latents and the transformer's
parallelize    the public functions

Videos are (batch, channels, frames, rows, columns).
"""
