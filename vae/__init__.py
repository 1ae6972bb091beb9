"""VAEs on several ranks. It knows neither diffusers nor ComfyUI.

Wan's VAE is read from a host's layers into a list of steps, which run on that host's weights. A clip is
processed in *rounds*. In a round each rank runs one *shard*: a latent frame, or a *band* of its rows.

reading        turns a host's layers into steps, and refuses layers that were changed
network        the steps of an encoder or decoder, and its rates, sizes and receptive field
steps          what each step computes, and which rows it needs
state          what steps work on: the current activation, and the weights and caches of a clip
rows           the rows that each rank computes at each step, and where ranks exchange them
schedule       the shards of each round, for each split
static_frames  skips encoder work on frames that do not change
stream         takes chunks of a clip, and yields the ranks' tasks round by round
runner         runs one rank's tasks

Any other VAE is split by its host's own tiles.

tiles          deals them out to the ranks, and has them blended as they come
tiles_noise    gives each tile the noise that it would get in one process

Videos are (batch, channels, frames, rows, columns).
"""

SPLITS = ("auto", "cache", "rows", "halo", "off")
"""It stands here because `wan-sp --help` reads it without importing torch."""
