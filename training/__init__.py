"""Fine-tuning, on the same sequence parallelism and collectives as inference.

config, run_spec  the TOML file, checked against the model and the data
data/             captions, tables and clips, and their encoding
latent_cache      latents and text embeddings, made once
dataset, loss     the examples of a step, and the flow-matching loss
trainer           the model and its optimizer on the ranks
loop              a run, with its checkpoint, validation and export

Latents are (channels, frames, rows, columns), with a batch before them where there is one.
"""
