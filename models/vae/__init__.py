"""diffusers' Wan VAE on several ranks, by way of `wan_sp.vae`.

layers       describes `AutoencoderKLWan` as steps
codec        `encode`, `decode` and streams, with tiling and progress; the same code drives ranks and pools
latents      normalization between the VAE's latents and the transformer's
parallelize  the public functions
"""
