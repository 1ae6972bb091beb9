"""Run ComfyUI's own forward with its tokens split over ranks, on `sp_backend.sharded`.

splitter        the interface: runs one forward, and reports what slowed it
context         the state of that forward
comfy_bindings  the names in ComfyUI that a worker rebinds; the only module that imports it
rebindings      the table of the layers' functions among them, by the models that use each
layers          linear layers and the like, which split long inputs and give their kernels plain tensors
attention       sends an attention call to Ulysses, or keeps it local
probes          finds out what a node's own attention depends on
work            counts how much of a forward is split
kitchen_rules   comfy-kitchen's operators that need no gather
compiled        torch.compile for blocks
"""
