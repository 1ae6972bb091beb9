"""Fine-tuning, on the same sequence parallelism and collectives as inference.

config, run_spec           the TOML file, checked against the model
foreign_keys               other trainers' keys, and ours for each
data/                      captions, tables, clips and buckets, and their encoding
survey, plan               what the clips hold, and what a run has still to do
latent_cache, cache_index  latents and text embeddings, made once
dataset, loss              the examples of a step, and the flow-matching loss
trainer                    the model and its optimizer on the ranks
initial_lora, fp8_linear   the LoRA that it starts from, and the frozen layers under it
loop                       a run, with its checkpoint, validation, event_log and export
provenance, output_folder  what a run may resume from, and what it may overwrite
failures                   errors that end all ranks together

Latents are (channels, frames, rows, columns), with a batch before them where there is one.
"""
