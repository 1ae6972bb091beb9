"""Fine-tuning, on the partitioning and the collectives that inference uses.

What is asked, checked before any long work:
    text, config, tables, captions, clips, job
Clips and captions to tensors, once:
    encoding, cache
A step:
    examples, loss, learner
The run:
    loop, checkpoints, export, samples

Latents are (channels, frames, rows, columns), with a batch before them where there is one.
"""
