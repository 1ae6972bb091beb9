"""The weights of ComfyUI's own model, mapped from their file and merged with patches, in any process.

loading        load a model with its weights in the file's mapping, again in each worker
state_dicts    read any Wan file as the state dict that ComfyUI expects
lazy_weight    a weight that is cast or dequantized only when it is read
patches        what a patcher changes in the weights, and merging it
merged_weight  a parameter that is merged only when it is read
"""
