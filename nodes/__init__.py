"""The ComfyUI nodes. They return ordinary MODEL and VAE values, whose weights live in worker processes.

extension     the three nodes, as ComfyUI shows them
comfy_compat  all that we use of ComfyUI's internals
settings      the options of the settings node
pooled_model  loads a model into the workers, and unloads it when ComfyUI asks
patcher       what other nodes may do to a model
loras         converts ComfyUI's weight patches to LoRA deltas
variants      which Wan models are supported
model         the MODEL, and its forward
translate     converts a forward's arguments from ComfyUI's form to diffusers'
vae           the VAE

Only `extension`, `comfy_compat` and `settings` load when ComfyUI starts, so they must not import diffusers.
"""
