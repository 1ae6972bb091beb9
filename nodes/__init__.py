"""The ComfyUI nodes. They return ordinary MODEL and VAE values, whose weights live in a pool.

extension   the three nodes, as ComfyUI shows them
host        all that we use of ComfyUI's internals
settings    the options, and ComfyUI's own choices where they are left open
lodger      a model's life in the workers: start, Cancel, making room, unloading
patcher     what other nodes may do to a model
loras       ComfyUI's weight patches, as changes for the workers
variants    which Wan models we run
model       the MODEL, and its forward
requests    what a forward is asked for, and which of that is refused
vae         the VAE

Only `extension`, `host` and `settings` load when ComfyUI starts, so they must not import diffusers.
"""
