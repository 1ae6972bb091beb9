"""Block-causal generation: one block of latent frames at a time, each attending only to earlier ones.

recipes   how a checkpoint was trained to be run, and how to tell that from its file
sampler   denoises block after block against a cache of keys and values
pipeline  `WanSPCausalPipeline`
"""
